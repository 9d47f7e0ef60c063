// The CTC loss. A block runs along one sequence, with a thread for each state.
// Scores are logarithms. They grow with the length while the gradients need their differences, so
// the loss keeps them as double.

// The states of a label are its ids with a blank before, between and after them. A sequence's
// lattice, [frames, states], starts at its entry of `lattice_offsets`.
#define CTC_PARAMETERS \
    const T* log_probs, const Int* labels, const Int* offsets, const Int* label_offsets, \
    const Int* lattice_offsets, Int classes, Int blank

struct ExtendedLabel {
    const Int* ids;
    Int states, classes, blank;

    DEVICE ExtendedLabel(const Int* labels, const Int* offsets, Int classes, Int blank)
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
    double top = max_or_zero(larger(larger(a, b), c));
    return log(exp(T(a - top)) + exp(T(b - top)) + exp(T(c - top))) + top;
}

template <class T> __global__ void ctc_forward(
    T* losses, double* saved_losses, double* lattices, CTC_PARAMETERS
) {
    ExtendedLabel label(labels, label_offsets, classes, blank);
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
    losses[blockIdx.x] = saved_losses[blockIdx.x] = 0 - log_add<T>(on_blank, on_id, never);
}

// `out` must start as zeros. `remainders` has the layout of `lattices`, and gets the backward
// scores: the log-sum over the paths that follow each frame and state.
template <class T> __global__ void ctc_backward(
    T* out, double* remainders, const T* g, const double* losses, const double* lattices,
    CTC_PARAMETERS
) {
    ExtendedLabel label(labels, label_offsets, classes, blank);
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
