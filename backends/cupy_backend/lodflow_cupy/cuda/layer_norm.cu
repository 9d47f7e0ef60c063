// Layer normalisation. See Tiling in common.cuh.

// `saved` [rows, 2] gets each row's mean minus its first element, and its inverse standard
// deviation. Subtracting the first element avoids cancellation when the mean is large.
template <class T> __global__ void layer_norm(
    T* out, T* saved, const T* x, const T* scale, const T* shift, double epsilon, TILING_PARAMETERS
) {
    Tiling tiling(TILING_ARGUMENTS);
    T origin = tiling.first < tiling.end ? x[tiling.first] : T(0);
    KahanSum<T> total, squares;
    ALONG(i, tiling) total += x[i] - origin;
    T mean = tiling.reduce_team(SUM, total.value) / length;
    ALONG(i, tiling) squares += (x[i] - origin - mean) * (x[i] - origin - mean);
    T inverse = 1 / sqrt(tiling.reduce_team(SUM, squares.value) / length + T(epsilon));
    ALONG(i, tiling) {
        T value = (x[i] - origin - mean) * inverse;
        if (scale) value *= scale[i - tiling.first];
        out[i] = shift ? value + shift[i - tiling.first] : value;
    }
    if (tiling.leads) saved[2 * tiling.output] = mean, saved[2 * tiling.output + 1] = inverse;
}

template <class T> __global__ void layer_norm_backward(
    T* out, const T* g, const T* saved, const T* x, const T* scale, TILING_PARAMETERS
) {
    Tiling tiling(TILING_ARGUMENTS);
    Int row = smaller(tiling.output, outputs - 1);
    T mean = saved[2 * row], inverse = saved[2 * row + 1];
    T origin = tiling.first < tiling.end ? x[tiling.first] : T(0);
    KahanSum<T> own_plain, own_weighted;
    ALONG(i, tiling) {
        T scaled = scale ? g[i] * scale[i - tiling.first] : g[i];
        own_plain += scaled, own_weighted += scaled * (x[i] - origin - mean) * inverse;
    }
    T plain = tiling.reduce_team(SUM, own_plain.value) / length;
    T weighted = tiling.reduce_team(SUM, own_weighted.value) / length;
    ALONG(i, tiling) {
        T scaled = scale ? g[i] * scale[i - tiling.first] : g[i];
        out[i] = inverse * (scaled - plain - (x[i] - origin - mean) * inverse * weighted);
    }
}

// Partial column sums for the gradients of the scale and the shift.
template <class T> __global__ void layer_norm_sums(
    T* for_scale, T* for_shift, const T* g, const T* saved, const T* x, TILING_PARAMETERS
) {
    Tiling tiling(TILING_ARGUMENTS);
    KahanSum<T> own_plain, own_weighted;
    Int row = tiling.start / inner;
    ALONG(i, tiling) {
        own_plain += g[i];
        own_weighted += g[i] * (x[i] - x[row * inner] - saved[2 * row]) * saved[2 * row + 1];
        row += team;
    }
    T plain = tiling.reduce_team(SUM, own_plain.value), weighted = tiling.reduce_team(SUM, own_weighted.value);
    if (tiling.leads) for_scale[tiling.output] = weighted, for_shift[tiling.output] = plain;
}
