// Moving elements: transposes, broadcasts, slices and joins.

// Reads `x` by up to six axes, innermost first. The last size follows from `count`.
template <class T> __global__ void restride(
    T* out, Int count, const T* x, Int start,
    Int size0, Int stride0, Int size1, Int stride1, Int size2, Int stride2,
    Int size3, Int stride3, Int size4, Int stride4, Int stride5
) {
    const Int sizes[] = {size0, size1, size2, size3, size4};
    const Int strides[] = {stride0, stride1, stride2, stride3, stride4};
    EACH(i, count) {
        Int rest = i, at = start;
#pragma unroll
        for (int axis = 0; axis < 5; ++axis) {
            if (rest == 0) break;
            Int outer = quotient(rest, sizes[axis]);
            at += (rest - outer * sizes[axis]) * strides[axis];
            rest = outer;
        }
        out[i] = x[at + rest * stride5];
    }
}

// `parts` has a row (first column, columns, address) for each array, in ascending order. Columns of
// `out` [*, width] that no part covers become zero.
template <class T> __global__ void join(
    T* out, Int count, Int width, Table parts, Int part_count
) {
    EACH(i, count) {
        Int row = quotient(i, width), column = i - row * width;
        const Int* part = parts.at + 3 * last_not_above(parts.at, part_count, 3, column);
        column -= part[0];
        out[i] = 0 <= column && column < part[1] ? ((const T*)part[2])[row * part[1] + column] : T();
    }
}

// `x` [*, columns] from column `start` of `out` [*, width], and zeros around it.
template <class T> __global__ void widen(
    T* out, Int count, Int width, const T* x, Int start, Int columns
) {
    EACH(i, count) {
        Int row = quotient(i, width), column = i - row * width - start;
        out[i] = 0 <= column && column < columns ? x[row * columns + column] : T();
    }
}
