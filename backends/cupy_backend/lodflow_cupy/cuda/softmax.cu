// Softmax and its cross-entropy. See Tiling in common.cuh.

template <class T> DEVICE T sum_of_exp(const Tiling& tiling, const T* x, T top) {
    KahanSum<T> total;
    ALONG(i, tiling) total += exp(x[i] - top);
    return tiling.reduce_team(SUM, total.value);
}

template <class T> __global__ void softmax(T* out, const T* x, Int logarithm, TILING_PARAMETERS) {
    Tiling tiling(TILING_ARGUMENTS);
    T top = max_or_zero(tiling.reduce_column(MAX, x)), total = sum_of_exp(tiling, x, top);
    T log_total = log(total);
    ALONG(i, tiling) out[i] = logarithm ? x[i] - top - log_total : exp(x[i] - top) / total;
}

template <class T> __global__ void softmax_backward(
    T* out, const T* g, const T* y, TILING_PARAMETERS
) {
    Tiling tiling(TILING_ARGUMENTS);
    KahanSum<T> own;
    ALONG(i, tiling) own += g[i] * y[i];
    T total = tiling.reduce_team(SUM, own.value);
    ALONG(i, tiling) out[i] = y[i] * (g[i] - total);
}

// `saved` [rows, 2] gets each row's maximum and sum of exponentials. A label that is too large has
// already failed its check.
template <class T> __global__ void cross_entropy(
    T* losses, T* saved, const T* x, const Int* labels, double smoothing, TILING_PARAMETERS
) {
    Tiling tiling(TILING_ARGUMENTS);
    T top = max_or_zero(tiling.reduce_column(MAX, x)), total = sum_of_exp(tiling, x, top), shifted = 0;
    if (smoothing) {
        KahanSum<T> own;
        ALONG(i, tiling) own += x[i] - top;
        shifted = tiling.reduce_team(SUM, own.value);
    }
    if (!tiling.leads) return;
    Int label = labels[tiling.output];
    T loss = 0;
    if (0 <= label && label < length) {
        loss = log(total) - (x[tiling.first + label] - top);
        if (smoothing) loss = T(1 - smoothing) * loss + T(smoothing) * (log(total) - shifted / length);
    }
    losses[tiling.output] = loss;
    saved[2 * tiling.output] = top, saved[2 * tiling.output + 1] = total;
}

template <class T> __global__ void cross_entropy_backward(
    T* out, Int count, const T* g, const T* saved, const T* x, const Int* labels, Int classes,
    double smoothing
) {
    T evenly = smoothing / classes, on_label = 1 - smoothing;
    EACH(i, count) {
        Int row = quotient(i, classes), label = labels[row];
        T target = evenly + (i - row * classes == label ? on_label : T(0));
        out[i] = label < 0 ? T(0) : g[row] * (exp(x[i] - saved[2 * row]) / saved[2 * row + 1] - target);
    }
}
