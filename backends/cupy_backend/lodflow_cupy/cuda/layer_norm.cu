// Layer and RMS normalisation; only the first is `centred`. See Tiling in common.cuh.

// `saved` [rows, 2] gets each row's mean minus its first element, and its inverse standard
// deviation. Subtracting the first element avoids cancellation when the mean is large.
// Given `products`, `x` is first made of them, a `bias` if there is one, and a `residual`.
template <class T> __global__ void layer_norm(
    T* out, Wide<T>* saved, T* x, const T* scale, const T* shift, double epsilon, Int centred,
    const Wide<T>* products, const T* bias, const T* residual, TILING_PARAMETERS
) {
    typedef Wide<T> W;
    Tiling tiling(TILING_ARGUMENTS);
    auto input = [&](Int i) {
        if (!products) return x[i];
        T branch = stored<T>(bias ? products[i] + number(bias[i - tiling.first]) : products[i]);
        return stored<T>(number(residual[i]) + number(branch));
    };
    // From here on, a thread reads only the elements of `x` that it has written itself.
    W origin = centred && tiling.first < tiling.end ? number(input(tiling.first)) : W(0), mean = 0;
    if (products) ALONG(i, tiling) x[i] = input(i);
    KahanSum<W> total, squares;
    if (centred) {
        ALONG(i, tiling) total += number(x[i]) - origin;
        mean = tiling.reduce_team(SUM, total.value) / length;
    }
    auto deviation = [&](Int i) { return number(x[i]) - origin - mean; };
    ALONG(i, tiling) squares += deviation(i) * deviation(i);
    W inverse = 1 / sqrt(tiling.reduce_team(SUM, squares.value) / length + W(epsilon));
    ALONG(i, tiling) {
        W value = deviation(i) * inverse;
        if (scale) value *= number(scale[i - tiling.first]);
        out[i] = stored<T>(shift ? value + number(shift[i - tiling.first]) : value);
    }
    if (tiling.leads) saved[2 * tiling.output] = mean, saved[2 * tiling.output + 1] = inverse;
}

// The output's gradient is `g`, plus `other_g` if that is given. The first `row_blocks` write the
// gradient of `x`. The others add up columns, in `sum_pieces`, for those of the scale and the shift.
template <class T> __global__ void layer_norm_backward(
    T* out, Wide<T>* for_scale, Wide<T>* for_shift, const T* g, const T* other_g,
    const Wide<T>* saved, const T* x, const T* scale, Int centred, Int row_blocks, Int sum_pieces,
    Int sum_team, TILING_PARAMETERS
) {
    typedef Wide<T> W;
    auto given = [&](Int i) { return number(other_g ? stored<T>(number(g[i]) + number(other_g[i])) : g[i]); };
    auto normal = [&](Int i, Int row) {
        return (number(x[i]) - (centred ? number(x[row * length]) : W(0)) - saved[2 * row]) * saved[2 * row + 1];
    };
    KahanSum<W> own_plain, own_weighted;
    if (blockIdx.x >= row_blocks) {
        Tiling columns(nullptr, sum_pieces * length, outputs, sum_pieces, length, sum_team, row_blocks);
        Int row = columns.start / length;
        ALONG(i, columns) own_plain += given(i), own_weighted += given(i) * normal(i, row), row += sum_team;
        W plain = columns.reduce_team(SUM, own_plain.value);
        W weighted = columns.reduce_team(SUM, own_weighted.value);
        if (columns.leads) for_scale[columns.output] = weighted, for_shift[columns.output] = plain;
        return;
    }
    Tiling tiling(TILING_ARGUMENTS);
    Int row = tiling.output;
    auto scaled = [&](Int i) { return scale ? rounded_product(given(i), number(scale[i - tiling.first])) : given(i); };
    ALONG(i, tiling) own_plain += scaled(i), own_weighted += scaled(i) * normal(i, row);
    W plain = centred ? tiling.reduce_team(SUM, own_plain.value) / length : W(0);
    W weighted = tiling.reduce_team(SUM, own_weighted.value) / length;
    ALONG(i, tiling) out[i] = stored<T>(saved[2 * row + 1] * (scaled(i) - plain - normal(i, row) * weighted));
}
