// The linear-chain CRF and CTC. A block takes a sequence and goes along it, a thread to a tag or
// state. Scores are logarithms, and -inf forbids a choice. Those of the losses grow with the
// length while the gradients need their differences, so they are kept as double.

// log(sum(exp(term(k)))) for k below `count`.
template <class T, class Term> DEVICE double log_total(Int count, Term term) {
    double top = -infinity<double>();
    T total = 0;
#pragma unroll 4
    for (Int k = 0; k < count; ++k) top = larger(top, term(k));
    top = peak(top);
#pragma unroll 4
    for (Int k = 0; k < count; ++k) total += exp(T(term(k) - top));
    return log(total) + top;
}

// The argmax of term(k), taking the first on a tie. NaN counts as the greatest.
template <class T, class Term> DEVICE Int best_of(Int count, Term term, T& top) {
    Int best = 0;
    top = term(0);
#pragma unroll 8
    for (Int k = 1; k < count; ++k) {
        T value = term(k);
        if (top == top && !(value <= top)) top = value, best = k;
    }
    return best;
}

#define BY_THREAD(i, count) for (Int i = threadIdx.x; i < (count); i += blockDim.x)
#define CRF_PARAMETERS \
    const T* emissions, const T* transitions, const T* start, const T* end, const Int* offsets, Int tags

// The log-partition, from the forward scores of the last row.
template <class T> DEVICE double crf_total(const double* last, const T* end, Int tags) {
    return log_total<T>(tags, [&](Int tag) { return last[tag] + end[tag]; });
}

// `scores` [rows, tags] gets the forward scores: the log-sum over the paths up to each row and tag.
template <class T> __global__ void crf_forward(T* totals, double* scores, CRF_PARAMETERS) {
    Int first = offsets[blockIdx.x], stop = offsets[blockIdx.x + 1];
    for (Int row = first; row < stop; ++row) {
        BY_THREAD(to, tags) {
            auto arriving = [&](Int from) {
                return scores[(row - 1) * tags + from] + transitions[from * tags + to];
            };
            double before = row == first ? start[to] : log_total<T>(tags, arriving);
            scores[row * tags + to] = before + emissions[row * tags + to];
        }
        __syncthreads();
    }
    if (threadIdx.x) return;
    totals[blockIdx.x] = first == stop ? 0 : crf_total(scores + (stop - 1) * tags, end, tags);
}

// `ahead` [rows, tags] gets the backward scores. `weights` [rows, 2] gets the sequence's
// log-partition and the gradient's weight for the transition into the row. `d_edges` [sequences, 2,
// tags] gets the gradients of the start and end scores.
template <class T> __global__ void crf_backward(
    T* d_emissions, T* d_edges, double* ahead, double* weights, const T* g, const double* scores,
    CRF_PARAMETERS
) {
    Int first = offsets[blockIdx.x], stop = offsets[blockIdx.x + 1];
    double total = first == stop ? 0 : crf_total(scores + (stop - 1) * tags, end, tags);
    T weight = total == -infinity<T>() ? T(0) : g[blockIdx.x];
    T* edges = d_edges + blockIdx.x * 2 * tags;
    if (first == stop) BY_THREAD(i, 2 * tags) edges[i] = 0;
    for (Int row = stop - 1; row >= first; --row) {
        BY_THREAD(from, tags) {
            auto leaving = [&](Int to) {
                return transitions[from * tags + to] + ahead[(row + 1) * tags + to];
            };
            Int at = row * tags + from;
            double after = row == stop - 1 ? end[from] : log_total<T>(tags, leaving);
            T slope = weight == 0 ? T(0) : weight * exp(T(scores[at] + after - total));
            ahead[at] = after + emissions[at], d_emissions[at] = slope;
            if (row == first) edges[from] = slope;
            if (row == stop - 1) edges[tags + from] = slope;
        }
        if (threadIdx.x == 0) weights[2 * row] = total, weights[2 * row + 1] = row > first ? weight : T(0);
        __syncthreads();
    }
}

// The transitions' gradient as partial sums [pieces, from, to], each over `share` rows.
template <class T> __global__ void crf_moves(
    T* out, Int count, const double* scores, const double* ahead, const double* weights,
    const T* transitions, Int tags, Int rows, Int share
) {
    EACH(i, count) {
        Int move = i % (tags * tags), from = move / tags, to = move % tags;
        Int first = i / (tags * tags) * share;
        Total<T> sum;
        for (Int row = first; row < smaller(first + share, rows); ++row) {
            if (weights[2 * row + 1] == 0) continue;
            double score = scores[(row - 1) * tags + from] + transitions[move] + ahead[row * tags + to];
            sum += T(weights[2 * row + 1]) * exp(T(score - weights[2 * row]));
        }
        out[i] = sum.value;
    }
}

// `scores` and `origins` are [rows, tags].
template <class T> __global__ void viterbi(Int* path, T* scores, int* origins, CRF_PARAMETERS) {
    Int first = offsets[blockIdx.x], stop = offsets[blockIdx.x + 1];
    for (Int row = first; row < stop; ++row) {
        BY_THREAD(to, tags) {
            auto arriving = [&](Int from) {
                return scores[(row - 1) * tags + from] + transitions[from * tags + to];
            };
            T before = start[to];
            if (row > first) origins[row * tags + to] = best_of(tags, arriving, before);
            scores[row * tags + to] = before + emissions[row * tags + to];
        }
        __syncthreads();
    }
    if (threadIdx.x || first == stop) return;
    T top;
    Int tag = best_of(tags, [&](Int last) { return scores[(stop - 1) * tags + last] + end[last]; }, top);
    for (Int row = stop - 1; row >= first; --row) {
        path[row] = tag;
        if (row > first) tag = origins[row * tags + tag];
    }
}

// The states of a label are its ids with a blank before, between and after them. A sequence's
// lattice, [frames, states], starts at its entry of `lattice_offsets`.
#define CTC_PARAMETERS \
    const T* log_probs, const Int* labels, const Int* offsets, const Int* label_offsets, \
    const Int* lattice_offsets, Int classes, Int blank

struct Spelling {
    const Int* ids;
    Int states, classes, blank;

    DEVICE Spelling(const Int* labels, const Int* offsets, Int classes, Int blank)
        : ids(labels + offsets[blockIdx.x]),
          states(2 * (offsets[blockIdx.x + 1] - offsets[blockIdx.x]) + 1), classes(classes), blank(blank) {}

    // An id out of range has already failed its check. Read it as the blank, to stay in bounds.
    DEVICE Int id(Int state) const {
        Int found = state % 2 ? ids[state / 2] : blank;
        return 0 <= found && found < classes ? found : blank;
    }
    DEVICE bool may_skip_to(Int state) const {
        return 2 <= state && state < states && id(state) != blank && id(state) != id(state - 2);
    }
};

template <class T> DEVICE double log_add(double a, double b, double c) {
    double top = peak(larger(larger(a, b), c));
    return log(exp(T(a - top)) + exp(T(b - top)) + exp(T(c - top))) + top;
}

template <class T> __global__ void ctc_forward(
    T* losses, double* kept_losses, double* lattices, CTC_PARAMETERS
) {
    Spelling label(labels, label_offsets, classes, blank);
    const double never = -infinity<double>();
    Int first = offsets[blockIdx.x], frames = offsets[blockIdx.x + 1] - first;
    double* scores = lattices + lattice_offsets[blockIdx.x];
    auto after = [&](Int frame, Int state) {
        if (state < 0) return never;
        return frame >= 0 ? scores[frame * label.states + state] : state ? never : 0.0;
    };
    for (Int frame = 0; frame < frames; ++frame) {
        BY_THREAD(state, label.states) {
            double skipping = label.may_skip_to(state) ? after(frame - 1, state - 2) : never;
            scores[frame * label.states + state] =
                log_add<T>(after(frame - 1, state), after(frame - 1, state - 1), skipping)
                + log_probs[(first + frame) * classes + label.id(state)];
        }
        __syncthreads();
    }
    if (threadIdx.x) return;
    double on_blank = after(frames - 1, label.states - 1), on_id = after(frames - 1, label.states - 2);
    losses[blockIdx.x] = kept_losses[blockIdx.x] = 0 - log_add<T>(on_blank, on_id, never);
}

// `out` must start as zeros. `remainders` has the layout of `lattices`, and gets the backward
// scores: the log-sum over the paths that follow each frame and state.
template <class T> __global__ void ctc_backward(
    T* out, double* remainders, const T* g, const double* losses, const double* lattices,
    CTC_PARAMETERS
) {
    Spelling label(labels, label_offsets, classes, blank);
    const double never = -infinity<double>(), loss = losses[blockIdx.x];
    if (loss == infinity<T>()) return;
    Int first = offsets[blockIdx.x], frames = offsets[blockIdx.x + 1] - first;
    const double* scores = lattices + lattice_offsets[blockIdx.x];
    double* rest = remainders + lattice_offsets[blockIdx.x];
    auto from = [&](Int frame, Int state) {
        if (state >= label.states) return never;
        return rest[frame * label.states + state] + log_probs[(first + frame) * classes + label.id(state)];
    };
    for (Int frame = frames - 1; frame >= 0; --frame) {
        BY_THREAD(state, label.states) {
            double& cell = rest[frame * label.states + state];
            if (frame == frames - 1) {
                cell = state >= label.states - 2 ? T(0) : never;
            } else {
                double skipping = label.may_skip_to(state + 2) ? from(frame + 1, state + 2) : never;
                cell = log_add<T>(from(frame + 1, state), from(frame + 1, state + 1), skipping);
            }
        }
        __syncthreads();
    }
    // States share classes, so one thread adds up a whole frame.
    BY_THREAD(frame, frames) {
        for (Int state = 0; state < label.states; ++state) {
            Int at = frame * label.states + state;
            out[(first + frame) * classes + label.id(state)] -= g[blockIdx.x] * exp(T(scores[at] + rest[at] + loss));
        }
    }
}
