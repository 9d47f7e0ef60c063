// Pooling over windows of images [batch, channels, height, width].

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
