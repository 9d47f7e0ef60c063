// The linear-chain CRF. A block runs along one sequence, with a thread for each tag.
// Scores are logarithms. They grow with the length while the gradients need their differences, so
// the loss keeps them as double. A score of -inf forbids a choice.

// log(sum(exp(term(k)))) for k below `count`.
template <class T, class Term> DEVICE double logsumexp(Int count, Term term) {
    double top = -infinity<double>();
    T total = 0;
#pragma unroll 4
    for (Int k = 0; k < count; ++k) top = larger(top, term(k));
    top = max_or_zero(top);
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

#define CRF_PARAMETERS \
    const T* emissions, const T* transitions, const T* start, const T* end, const Int* offsets, Int tags

// The log-partition, from the forward scores of the last row.
template <class T> DEVICE double crf_total(const double* last, const T* end, Int tags) {
    return logsumexp<T>(tags, [&](Int tag) { return last[tag] + end[tag]; });
}

// `scores` [rows, tags] gets the forward scores: the log-sum over the paths up to each row and tag.
template <class T> __global__ void crf_forward(T* totals, double* scores, CRF_PARAMETERS) {
    Int first = offsets[blockIdx.x], stop = offsets[blockIdx.x + 1];
    for (Int row = first; row < stop; ++row) {
        BY_THREAD(to, tags) {
            auto arriving = [&](Int from) {
                return scores[(row - 1) * tags + from] + transitions[from * tags + to];
            };
            double before = row == first ? start[to] : logsumexp<T>(tags, arriving);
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
            double after = row == stop - 1 ? end[from] : logsumexp<T>(tags, leaving);
            T grad = weight == 0 ? T(0) : weight * exp(T(scores[at] + after - total));
            ahead[at] = after + emissions[at], d_emissions[at] = grad;
            if (row == first) edges[from] = grad;
            if (row == stop - 1) edges[tags + from] = grad;
        }
        if (threadIdx.x == 0) weights[2 * row] = total, weights[2 * row + 1] = row > first ? weight : T(0);
        __syncthreads();
    }
}

// The transitions' gradient as partial sums [pieces, from, to], each over `share` rows.
template <class T> __global__ void crf_transition_grads(
    T* out, Int count, const double* scores, const double* ahead, const double* weights,
    const T* transitions, Int tags, Int rows, Int share
) {
    EACH(i, count) {
        Int move = i % (tags * tags), from = move / tags, to = move % tags;
        Int first = i / (tags * tags) * share;
        KahanSum<T> sum;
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
