// Patches of images [batch, channels, height, width], which are laid out as
// [channels, window rows, window columns, batch, windows down, windows across].

// One axis: window w covers the pixels w * stride - before + k * dilation, for k below size.
struct Axis { Int length, size, windows, stride, dilation, before; };

#define IMAGE_PARAMETERS \
    Int batch, Int channels, Int height, Int tall, Int rows, Int stride0, Int dilation0, Int top, \
    Int width, Int wide, Int columns, Int stride1, Int dilation1, Int left
#define AXES \
    Axis down{height, tall, rows, stride0, dilation0, top}, \
         across{width, wide, columns, stride1, dilation1, left}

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
