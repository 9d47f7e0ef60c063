// Optimizers: one launch updates many parameters.

enum Rule { SGD, MOMENTUM, NESTEROV, ADAM };
constexpr int SHARE = 2048;  // the elements of one block

template <class T> struct Entry {
    Int first_block, size;
    T *parameter, *mean, *square;
    const T *gradient, *rate;
    const Int* step;

    DEVICE Entry(const Int* at)
        : first_block(at[0]), size(at[1]), parameter((T*)at[2]), mean((T*)at[3]), square((T*)at[4]),
          gradient((T*)at[5]), rate((T*)at[6]), step((Int*)at[7]) {}
};

// `beta1` is also the decay of momentum.
template <class T> __global__ void update(
    Table table, Int entries, Int rule, double beta1, double beta2, double epsilon,
    double weight_decay
) {
    Entry<T> entry = {table.at + 8 * last_not_above(table.at, entries, 8, blockIdx.x)};
    __shared__ T corrections[2];
    if (rule == ADAM && threadIdx.x < 2)
        corrections[threadIdx.x] = 1 - pow(threadIdx.x ? beta2 : beta1, double(*entry.step));
    __syncthreads();
    T rate = *entry.rate, decay1 = beta1, decay2 = beta2, share1 = 1 - beta1, share2 = 1 - beta2;
    T stride = rule == ADAM ? rate / corrections[0] : rate;
    T root = rule == ADAM ? sqrt(corrections[1]) : T(1);
    T shrink = weight_decay ? 1 - rate * T(weight_decay) : T(1), floor = epsilon;
    Int start = (blockIdx.x - entry.first_block) * SHARE, end = smaller(start + SHARE, entry.size);
    for (Int i = start + threadIdx.x; i < end; i += THREADS) {
        T move = entry.gradient[i], value = entry.parameter[i];
        if (rule == ADAM) {
            T mean = decay1 * entry.mean[i] + share1 * move;
            T square = decay2 * entry.square[i] + share2 * (move * move);
            entry.mean[i] = mean, entry.square[i] = square;
            move = mean / (sqrt(square) / root + floor);
        } else if (rule != SGD) {
            T velocity = entry.mean[i] = decay1 * entry.mean[i] + move;
            move = rule == NESTEROV ? move + decay1 * velocity : velocity;
        }
        entry.parameter[i] = value * shrink - stride * move;
    }
}

template <class T> __global__ void adam_rate(
    T* corrected, T* next_first, T* next_second, const T* rate, const T* first, const T* second,
    double beta1, double beta2
) {
    if (threadIdx.x) return;
    *corrected = *rate * (sqrt(1 - *second) / (1 - *first));
    *next_first = *first * T(beta1), *next_second = *second * T(beta2);
}
