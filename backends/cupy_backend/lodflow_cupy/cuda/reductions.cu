// Reductions along an axis or within sequences. See Tiling in common.cuh.

// Given `divisors`, each of them divides `repeats` outputs in a row.
template <class T> __global__ void reduce(
    T* out, const T* x, Int op, const T* divisors, Int repeats, TILING_PARAMETERS
) {
    Tiling tiling(TILING_ARGUMENTS);
    T value = tiling.reduce_column(op, x);
    if (offsets && tiling.first >= tiling.end) value = 0;
    if (tiling.leads) out[tiling.output] = divisors ? value / divisors[quotient(tiling.output, repeats)] : value;
}

// Several sums in one launch. `sums` holds for each its first block, `out`, `x` and its tiling.
template <class T> __global__ void sum_each(Table sums, Int count) {
    const Int* own = sums.at + 8 * last_not_above(sums.at, count, 8, blockIdx.x);
    Tiling tiling(nullptr, own[3], own[4], own[5], own[6], own[7], own[0]);
    T value = tiling.reduce_column(SUM, (const T*)own[2]);
    if (tiling.leads) ((T*)own[1])[tiling.output] = value;
}

// The index of the column's first element that equals `top` or is NaN.
template <class T> DEVICE Int first_holding(const Tiling& tiling, const T* x, T top) {
    Int found = neutral<Int>(MIN);
    ALONG(i, tiling) {
        if (x[i] == top || x[i] != x[i]) {
            found = i;
            break;
        }
    }
    return tiling.reduce_team(MIN, found);
}

template <class T> __global__ void argmax(Int* out, const T* x, TILING_PARAMETERS) {
    Tiling tiling(TILING_ARGUMENTS);
    Int found = first_holding(tiling, x, tiling.reduce_column(MAX, x));
    if (tiling.leads) out[tiling.output] = (found - tiling.first) / inner;
}

template <class T> __global__ void route_to_maximum(
    T* out, const T* g, const T* x, const T* top, TILING_PARAMETERS
) {
    Tiling tiling(TILING_ARGUMENTS);
    Int found = first_holding(tiling, x, tiling.output < outputs ? top[tiling.output] : T(0));
    ALONG(i, tiling) out[i] = i == found ? g[tiling.output] : T(0);
}

// One thread a piece. With several pieces, `totals` holds the running sums of the pieces' sums.
template <class T> __global__ void running_sum(
    T* out, const T* x, const T* totals, Int reverse, TILING_PARAMETERS
) {
    Tiling tiling(TILING_ARGUMENTS);
    if (tiling.first >= tiling.end) return;
    Int direction = reverse ? -1 : 1, earlier = tiling.output / inner % pieces - direction;
    KahanSum<T> total(0 <= earlier && earlier < pieces ? totals[tiling.output - direction * inner] : T(0));
    Int rows = (tiling.end - tiling.first + inner - 1) / inner;
    for (Int row = 0; row < rows; ++row) {
        Int i = tiling.first + (reverse ? rows - 1 - row : row) * inner;
        out[i] = total += x[i];
    }
}
