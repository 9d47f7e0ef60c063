// Reductions along an axis or within sequences. See Tiling in common.cuh.

template <class T> __global__ void reduce(T* out, const T* x, Int how, WALK_PARAMETERS) {
    Walk walk(WALK_ARGUMENTS);
    T value = walk.fold_column(how, x);
    if (walk.leads) out[walk.output] = offsets && walk.first >= walk.end ? T(0) : value;
}

// The index of the column's first element that equals `top` or is NaN.
template <class T> DEVICE Int first_holding(const Walk& walk, const T* x, T top) {
    Int found = neutral<Int>(MIN);
    ALONG(i, walk) {
        if (x[i] == top || x[i] != x[i]) {
            found = i;
            break;
        }
    }
    return walk.fold(MIN, found);
}

template <class T> __global__ void argmax(Int* out, const T* x, WALK_PARAMETERS) {
    Walk walk(WALK_ARGUMENTS);
    Int found = first_holding(walk, x, walk.fold_column(MAX, x));
    if (walk.leads) out[walk.output] = (found - walk.first) / inner;
}

template <class T> __global__ void route_to_maximum(
    T* out, const T* g, const T* x, const T* top, WALK_PARAMETERS
) {
    Walk walk(WALK_ARGUMENTS);
    Int found = first_holding(walk, x, walk.output < outputs ? top[walk.output] : T(0));
    ALONG(i, walk) out[i] = i == found ? g[walk.output] : T(0);
}

// One thread a piece. With several pieces, `totals` holds the running sums of the pieces' sums.
template <class T> __global__ void running_sum(
    T* out, const T* x, const T* totals, Int reverse, WALK_PARAMETERS
) {
    Walk walk(WALK_ARGUMENTS);
    if (walk.first >= walk.end) return;
    Int direction = reverse ? -1 : 1, earlier = walk.output / inner % pieces - direction;
    Total<T> total(0 <= earlier && earlier < pieces ? totals[walk.output - direction * inner] : T(0));
    Int rows = (walk.end - walk.first + inner - 1) / inner;
    for (Int row = 0; row < rows; ++row) {
        Int i = walk.first + (reverse ? rows - 1 - row : row) * inner;
        out[i] = total += x[i];
    }
}
