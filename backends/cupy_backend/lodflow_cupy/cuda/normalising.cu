// Softmax, its cross-entropy, and layer norm. See Walk.

template <class T> DEVICE T sum_of_exp(const Walk& walk, const T* x, T top) {
    Total<T> total;
    ALONG(i, walk) total += exp(x[i] - top);
    return walk.fold(SUM, total.value);
}

template <class T> __global__ void softmax(T* out, const T* x, Int logarithm, WALK_PARAMETERS) {
    Walk walk(WALK_ARGUMENTS);
    T top = peak(walk.fold_column(MAX, x)), total = sum_of_exp(walk, x, top);
    T log_total = log(total);
    ALONG(i, walk) out[i] = logarithm ? x[i] - top - log_total : exp(x[i] - top) / total;
}

template <class T> __global__ void softmax_backward(
    T* out, const T* g, const T* y, WALK_PARAMETERS
) {
    Walk walk(WALK_ARGUMENTS);
    Total<T> own;
    ALONG(i, walk) own += g[i] * y[i];
    T total = walk.fold(SUM, own.value);
    ALONG(i, walk) out[i] = y[i] * (g[i] - total);
}

// `saved` [rows, 2] gets each row's maximum and sum of exponentials. A label that is too large has
// already failed its check.
template <class T> __global__ void cross_entropy(
    T* losses, T* kept, const T* x, const Int* labels, double smoothing, WALK_PARAMETERS
) {
    Walk walk(WALK_ARGUMENTS);
    T top = peak(walk.fold_column(MAX, x)), total = sum_of_exp(walk, x, top), shifted = 0;
    if (smoothing) {
        Total<T> own;
        ALONG(i, walk) own += x[i] - top;
        shifted = walk.fold(SUM, own.value);
    }
    if (!walk.leads) return;
    Int label = labels[walk.output];
    T loss = 0;
    if (0 <= label && label < length) {
        loss = log(total) - (x[walk.first + label] - top);
        if (smoothing) loss = T(1 - smoothing) * loss + T(smoothing) * (log(total) - shifted / length);
    }
    losses[walk.output] = loss;
    kept[2 * walk.output] = top, kept[2 * walk.output + 1] = total;
}

template <class T> __global__ void cross_entropy_backward(
    T* out, Int count, const T* g, const T* kept, const T* x, const Int* labels, Int classes,
    double smoothing
) {
    T evenly = smoothing / classes, on_label = 1 - smoothing;
    EACH(i, count) {
        Int row = quotient(i, classes), label = labels[row];
        T target = evenly + (i - row * classes == label ? on_label : T(0));
        out[i] = label < 0 ? T(0) : g[row] * (exp(x[i] - kept[2 * row]) / kept[2 * row + 1] - target);
    }
}

// `saved` [rows, 2] gets each row's mean minus its first element, and its inverse standard
// deviation. Subtracting the first element avoids cancellation when the mean is large.
template <class T> __global__ void layer_norm(
    T* out, T* kept, const T* x, const T* scale, const T* shift, double epsilon, WALK_PARAMETERS
) {
    Walk walk(WALK_ARGUMENTS);
    T origin = walk.first < walk.end ? x[walk.first] : T(0);
    Total<T> total, squares;
    ALONG(i, walk) total += x[i] - origin;
    T mean = walk.fold(SUM, total.value) / length;
    ALONG(i, walk) squares += (x[i] - origin - mean) * (x[i] - origin - mean);
    T inverse = 1 / sqrt(walk.fold(SUM, squares.value) / length + T(epsilon));
    ALONG(i, walk) {
        T value = (x[i] - origin - mean) * inverse;
        if (scale) value *= scale[i - walk.first];
        out[i] = shift ? value + shift[i - walk.first] : value;
    }
    if (walk.leads) kept[2 * walk.output] = mean, kept[2 * walk.output + 1] = inverse;
}

template <class T> __global__ void layer_norm_backward(
    T* out, const T* g, const T* kept, const T* x, const T* scale, WALK_PARAMETERS
) {
    Walk walk(WALK_ARGUMENTS);
    Int row = smaller(walk.output, outputs - 1);
    T mean = kept[2 * row], inverse = kept[2 * row + 1];
    T origin = walk.first < walk.end ? x[walk.first] : T(0);
    Total<T> own_plain, own_weighted;
    ALONG(i, walk) {
        T scaled = scale ? g[i] * scale[i - walk.first] : g[i];
        own_plain += scaled, own_weighted += scaled * (x[i] - origin - mean) * inverse;
    }
    T plain = walk.fold(SUM, own_plain.value) / length;
    T weighted = walk.fold(SUM, own_weighted.value) / length;
    ALONG(i, walk) {
        T scaled = scale ? g[i] * scale[i - walk.first] : g[i];
        out[i] = inverse * (scaled - plain - (x[i] - origin - mean) * inverse * weighted);
    }
}

// Partial column sums for the gradients of the scale and the shift.
template <class T> __global__ void layer_norm_sums(
    T* for_scale, T* for_shift, const T* g, const T* kept, const T* x, WALK_PARAMETERS
) {
    Walk walk(WALK_ARGUMENTS);
    Total<T> own_plain, own_weighted;
    Int row = walk.start / inner;
    ALONG(i, walk) {
        own_plain += g[i];
        own_weighted += g[i] * (x[i] - x[row * inner] - kept[2 * row]) * kept[2 * row + 1];
        row += team;
    }
    T plain = walk.fold(SUM, own_plain.value), weighted = walk.fold(SUM, own_weighted.value);
    if (walk.leads) for_scale[walk.output] = weighted, for_shift[walk.output] = plain;
}
