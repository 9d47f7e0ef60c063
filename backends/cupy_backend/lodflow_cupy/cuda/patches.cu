// Windows on images [batch, channels, height, width]: pooling, and patches, which are
// [channels, window rows, window columns, batch, windows down, windows across].

// One axis: window w covers the pixels w * stride - before + k * dilation, for k below size.
struct Axis { Int extent, size, windows, stride, dilation, before; };

#define IMAGE_PARAMETERS \
    Int batch, Int channels, Int height, Int tall, Int rows, Int stride0, Int dilation0, Int top, \
    Int width, Int wide, Int columns, Int stride1, Int dilation1, Int left
#define AXES \
    Axis down{height, tall, rows, stride0, dilation0, top}, \
         across{width, wide, columns, stride1, dilation1, left}

// Returns index % size, and divides `index` by `size`.
DEVICE Int next_digit(Int& index, Int size) {
    Int digit = modulo(index, size);
    index = quotient(index, size);
    return digit;
}

// The window that has `pixel` at its place `k`, or -1.
DEVICE Int window_over(const Axis& axis, Int pixel, Int k) {
    Int start = pixel + axis.before - k * axis.dilation;
    if (start < 0) return -1;
    Int window = quotient(start, axis.stride);
    return window * axis.stride == start && window < axis.windows ? window : -1;
}

template <class T> __global__ void unfold(T* out, Int count, const T* x, IMAGE_PARAMETERS) {
    AXES;
    EACH(i, count) {
        Int rest = i, column = next_digit(rest, columns), row = next_digit(rest, rows);
        Int image = next_digit(rest, batch);
        column = column * across.stride - left + next_digit(rest, wide) * across.dilation;
        row = row * down.stride - top + next_digit(rest, tall) * down.dilation;
        bool is_inside = 0 <= row && row < height && 0 <= column && column < width;
        out[i] = is_inside ? x[((image * channels + rest) * height + row) * width + column] : T(0);
    }
}

// Each pixel gathers from the windows over it, so no atomics are needed.
template <class T> __global__ void fold(T* out, Int count, const T* patches, IMAGE_PARAMETERS) {
    AXES;
    EACH(i, count) {
        Int image = i, x = next_digit(image, width), y = next_digit(image, height);
        Int channel = next_digit(image, channels);
        T total = 0;
        for (Int ky = 0; ky < tall; ++ky) {
            Int row = window_over(down, y, ky);
            for (Int kx = 0; row >= 0 && kx < wide; ++kx) {
                Int column = window_over(across, x, kx), plane = (channel * tall + ky) * wide + kx;
                if (column >= 0) total += patches[((plane * batch + image) * rows + row) * columns + column];
            }
        }
        out[i] = total;
    }
}

// `down` and `across` list each window's consecutive indices on their axis, padded with -1.
#define POOL_PARAMETERS \
    Int height, Int width, const Int* down, Int rows, Int tall, const Int* across, Int columns, Int wide

// Max pooling if `winners` is given, which gets each maximum's index (or -1). Otherwise a sum.
template <class T> __global__ void pool(T* out, Int count, Int* winners, const T* x, POOL_PARAMETERS) {
    EACH(i, count) {
        Int plane = i, column = next_digit(plane, columns), row = next_digit(plane, rows), winner = -1;
        T result = 0;
        for (Int ky = 0; ky < tall && down[row * tall + ky] >= 0; ++ky) {
            for (Int kx = 0; kx < wide && across[column * wide + kx] >= 0; ++kx) {
                Int pixel = (plane * height + down[row * tall + ky]) * width + across[column * wide + kx];
                if (!winners) result += x[pixel];
                else if (winner < 0 || (result == result && !(x[pixel] <= result)))
                    result = x[pixel], winner = pixel;
            }
        }
        out[i] = result;
        if (winners) winners[i] = winner;
    }
}

// For each place of an axis, the first window over it and the one after the last.
template <class T> __global__ void windows_over(
    T* out, Int count, const Int* places, Int windows, Int longest
) {
    EACH(place, count) {
        Int first = windows, end = 0;
        for (Int window = 0; longest && window < windows; ++window) {
            Int start = places[window * longest], k = place - start;
            if (start >= 0 && 0 <= k && k < longest && places[window * longest + k] >= 0)
                first = smaller(first, window), end = window + 1;
        }
        out[2 * place] = first, out[2 * place + 1] = end;
    }
}

// `down` and `across` come from `windows_over`.
template <class T> __global__ void pool_backward(
    T* out, Int count, const T* g, const Int* winners, Int height, Int width,
    const Int* down, Int rows, const Int* across, Int columns
) {
    EACH(i, count) {
        Int plane = i, x = next_digit(plane, width), y = next_digit(plane, height);
        T total = 0;
        for (Int row = down[2 * y]; row < down[2 * y + 1]; ++row) {
            for (Int column = across[2 * x]; column < across[2 * x + 1]; ++column) {
                Int window = (plane * rows + row) * columns + column;
                if (!winners || winners[window] == i) total += g[window];
            }
        }
        out[i] = total;
    }
}
