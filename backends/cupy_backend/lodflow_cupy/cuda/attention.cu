// Attention on packed sequences, in tiles: no score is ever stored, and nothing is padded.
//
// A block owns OWN rows (queries, or keys in the second backward pass) of one sequence and one
// head. It loops over the rows of the other side, OTHER at a time. Each warp holds SHARE of the
// block's rows, and each lane scores one row of the other side. The sums for a band of BAND
// columns stay in registers; a wider head is scored again for each band.
//
// T is the type of the arrays, and W, which is Wide<T>, that of all arithmetic.
//
// The backward pass subtracts the forward pass's maximum from scores that it computes again, and
// exponentiates the difference. So every pass must round a score in exactly the same way.

constexpr int SHARE = 4, WARPS = 4, OWN = SHARE * WARPS, OTHER = 32, COLUMNS = 64;
constexpr int TURNS = 4, BAND = 32 * TURNS;
// The blocks that a multiprocessor must have registers for: as many as fit without spilling.
#define BOUNDS(blocks) 32 * WARPS, sizeof(T) == 8 ? 2 : blocks

// Some rows of one head of an array [rows, heads * width].
template <class T> struct Tile {
    T* x;
    int pitch, width, rows;

    DEVICE Tile(T* array, Int row, int rows, int heads, int head, int width)
        : x(array + (row * heads + head) * width), pitch(heads * width), width(width), rows(rows) {}
    DEVICE T* operator[](int row) const { return x + Int(row) * pitch; }
};

// A tile whose first `cached` rows are in a cache's storage of `height` rows, at their slots.
template <class T> struct CachedTile : Tile<const T> {
    const T* storage;
    const Int* slots;
    Int start, height;
    int cached;

    DEVICE const T* operator[](int row) const {
        if (row >= cached) return Tile<const T>::operator[](row);
        return storage + smaller(Bits(slots[row] + start), Bits(height - 1)) * this->pitch;
    }
};

// The dot products of this warp's own rows with this lane's other row.
template <class T, class W, class Other> DEVICE void multiply(
    W (&dots)[SHARE], const Tile<const T>& own, const Other& other
) {
    __shared__ __align__(16) W ours[COLUMNS][OWN + SHARE];
    __shared__ W theirs[OTHER][COLUMNS + 1];
    int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    for (int j = 0; j < SHARE; ++j) dots[j] = 0;
    for (int base = 0; base < own.width; base += COLUMNS) {
        int columns = smaller(own.width - base, int(COLUMNS));
        __syncthreads();
        for (int k = lane; k < columns; k += 32) {
#pragma unroll
            for (int turn = 0, row = warp; turn < OWN / WARPS; ++turn, row += WARPS)
                ours[k][row] = row < own.rows ? number(own[row][base + k]) : W(0);
#pragma unroll
            for (int turn = 0, row = warp; turn < OTHER / WARPS; ++turn, row += WARPS)
                theirs[row][k] = row < other.rows ? number(other[row][base + k]) : W(0);
        }
        __syncthreads();
        if (warp * SHARE >= own.rows) continue;
#pragma unroll 4
        for (int k = 0; k < columns; ++k) {
            W value = theirs[lane][k];
#pragma unroll
            for (int j = 0; j < SHARE; ++j) dots[j] = fma(ours[k][warp * SHARE + j], value, dots[j]);
        }
    }
}

// The sums for this warp's rows of `out`, in the band that starts at the column `base`.
template <class T> struct Band {
    typedef Wide<T> W;
    Tile<T> out;
    int base;
    W sums[TURNS][SHARE] = {};

    DEVICE Band(Tile<T> out, int base) : out(out), base(base) {}
    DEVICE int column(int turn) const { return base + 32 * turn + threadIdx.x % 32; }

    DEVICE void rescale(int j, W factor) {
#pragma unroll
        for (int turn = 0; turn < TURNS; ++turn) sums[turn][j] *= factor;
    }

    // Adds weights @ other. Each lane brings the weights of one row of `other`.
    template <class Other> DEVICE void add(const W (&weights)[SHARE], const Other& other) {
        __shared__ __align__(16) W posted[WARPS][OTHER][SHARE];
        int warp = threadIdx.x / 32;
        if (warp * SHARE >= out.rows) return;
        __syncwarp();
        for (int j = 0; j < SHARE; ++j) posted[warp][threadIdx.x % 32][j] = weights[j];
        __syncwarp();
#pragma unroll 2
        for (int row = 0; row < other.rows; ++row) {
            const T* values = other[row];
#pragma unroll
            for (int turn = 0; turn < TURNS; ++turn) {
                if (column(turn) >= out.width) continue;
                W value = number(values[column(turn)]);
#pragma unroll
                for (int j = 0; j < SHARE; ++j) sums[turn][j] += posted[warp][row][j] * value;
            }
        }
    }

    DEVICE void write() const {
#pragma unroll
        for (int j = 0; j < SHARE; ++j) {
            int row = threadIdx.x / 32 * SHARE + j;
#pragma unroll
            for (int turn = 0; turn < TURNS; ++turn)
                if (row < out.rows && column(turn) < out.width) out[row][column(turn)] = stored<T>(sums[turn][j]);
        }
    }
};

// A query sees the keys from `left` before its position to `right` after it; both fit an int.
// `bias` is [2 * reach + 1, heads]. A sequence's cached keys, if there are `cache_offsets`, come
// before its others, if there are `key_offsets`.
#define SHAPE_PARAMETERS \
    const Int* query_offsets, const Int* key_offsets, const Int* cache_offsets, Int count, \
    Int heads, Int kv_heads, Int width, Int value_width, Int left, Int right, double scale, \
    const T* bias, Int reach, const Int* random_key, double rate, Int longest_query, Int longest_key
#define SHAPE_ARGUMENTS \
    query_offsets, key_offsets, cache_offsets, count, heads, kv_heads, width, value_width, left, \
    right, scale, bias, reach, random_key, rate, longest_query, longest_key

// The tile that a block works on. The tiles of sequence s start at index offsets[s] / OWN + s.
template <class T> struct Task {
    typedef Wide<T> W;
    Int first_query, first_key = 0, first_slot = 0, longest_query, longest_key;
    int tile, sequence, head, place, queries, keys = 0, cached = 0;
    int rows;        // in this block's tile; 0 or less if it has none
    int begin, end;  // the rows of the other side that meet one of them
    int heads, left, right, reach;
    W scale;
    const T* bias;
    Random random;
    float rate;
    W kept;

    DEVICE Task(bool owns_keys, SHAPE_PARAMETERS)
        : longest_query(longest_query), longest_key(longest_key), heads(heads), left(left),
          right(right), reach(reach), scale(scale), bias(bias), random(random_key), rate(rate),
          kept(keep_scale(rate)) {
        const Int* offsets = owns_keys ? key_offsets : query_offsets;
        unsigned own_heads = owns_keys ? kv_heads : heads;
        tile = blockIdx.x / own_heads, head = blockIdx.x % own_heads;
        Int low = 0, high = count;
        while (high - low > 1) {
            Int middle = (low + high) / 2;
            if (offsets[middle] / OWN + middle <= tile) low = middle; else high = middle;
        }
        sequence = low, place = (tile - offsets[low] / OWN - low) * OWN;
        first_query = query_offsets[low], queries = query_offsets[low + 1] - first_query;
        if (key_offsets) first_key = key_offsets[low], keys = key_offsets[low + 1] - first_key;
        if (cache_offsets) first_slot = cache_offsets[low], cached = cache_offsets[low + 1] - first_slot;
        keys += cached;
        rows = smaller((owns_keys ? keys : queries) - place, int(OWN));
        Int others = owns_keys ? queries : keys, level = place + others - (owns_keys ? keys : queries);
        begin = larger(level - (owns_keys ? right : left), Int(0));
        end = larger(smaller(level + rows + (owns_keys ? left : right), others), Int(0));
    }

    // A sequence's last query has the position of its last key.
    DEVICE int distance(int query, int key) const { return (key - keys) - (query - queries); }
    DEVICE bool sees(int query, int key) const {
        return query < queries && key < keys && -left <= distance(query, key) && distance(query, key) <= right;
    }
    DEVICE Int bias_row(int distance) const { return Int(reach) + larger(-reach, smaller(distance, reach)); }
    DEVICE W score(W dot, int head, int query, int key) const {
        W scaled = rounded_product(dot, scale);
        return bias ? scaled + number(bias[bias_row(distance(query, key)) * heads + head]) : scaled;
    }
    DEVICE W dropout(int head, int query, int key) const {
        if (!rate) return kept;
        Int at = ((Int(sequence) * heads + head) * longest_query + query) * longest_key + key;
        return random.at(at) >= rate ? kept : W(0);
    }

    // Turns a dot product into the weight that the forward pass used, and `slope`, which is
    // g . value, into the score's gradient.
    DEVICE void differentiate(
        W& dot, W& slope, int head, int query, int key, const W* saved, const W* overlaps
    ) const {
        if (!sees(query, key)) {
            dot = slope = 0;
            return;
        }
        Int at = (first_query + query) * heads + head;
        W weight = exp(score(dot, head, query, key) - saved[2 * at]) * saved[2 * at + 1];
        W factor = dropout(head, query, key);
        slope = weight * (rounded_product(slope, factor) - overlaps[at]), dot = weight * factor;
    }
};

// `saved` [query rows, heads, 2], if given, gets each softmax's maximum and the inverse of its sum.
template <class T> __global__ void __launch_bounds__(BOUNDS(4)) attend(
    T* out, Wide<T>* saved, const T* query, const T* key, const T* value, const T* storage, Int height,
    const Int* slots, Int key_start, Int value_start, SHAPE_PARAMETERS
) {
    typedef Wide<T> W;
    Task<T> task(false, SHAPE_ARGUMENTS);
    if (task.rows <= 0) return;
    int lane = threadIdx.x % 32, share = threadIdx.x / 32 * SHARE;
    int head = task.head, kv_head = head / (int(heads) / int(kv_heads));
    Int row = task.first_query + task.place;
    Tile<const T> own(query, row, task.rows, heads, head, width);
    auto others = [&](const T* x, int start, int size, Int shift) {
        int rows = smaller(task.end - start, int(OTHER));
        Tile<const T> plain(x, task.first_key + start - task.cached, rows, kv_heads, kv_head, size);
        const Int* own_slots = slots + task.first_slot + start;
        return CachedTile<T>{plain, storage + kv_head * size, own_slots, shift, height, task.cached - start};
    };
    for (int base = 0; base == 0 || base < value_width; base += BAND) {
        Band<T> band(Tile<T>(out, row, task.rows, heads, head, value_width), base);
        W tops[SHARE], totals[SHARE], weights[SHARE];
        for (int j = 0; j < SHARE; ++j) tops[j] = -infinity<W>(), totals[j] = 0;
        for (int start = task.begin; start < task.end; start += OTHER) {
            multiply<T>(weights, own, others(key, start, width, key_start));
            if (share >= task.rows) continue;
#pragma unroll
            for (int j = 0; j < SHARE; ++j) {
                int place = task.place + share + j, other = start + lane;
                W score = task.sees(place, other) ? task.score(weights[j], head, place, other) : -infinity<W>();
                W top = larger(tops[j], warp_reduce(MAX, score)), weight = exp(score - max_or_zero(top));
                W earlier = totals[j] * exp(tops[j] - max_or_zero(top));
                tops[j] = top, totals[j] = earlier + warp_reduce(SUM, weight);
                W inverse = totals[j] == 0 ? W(0) : 1 / totals[j];
                band.rescale(j, earlier * inverse);
                weights[j] = weight * inverse * task.dropout(head, place, other);
            }
            band.add(weights, others(value, start, value_width, value_start));
        }
        band.write();
#pragma unroll
        for (int j = 0; j < SHARE; ++j) {
            if (!saved || lane || share + j >= task.rows) continue;
            W* stats = saved + 2 * ((row + share + j) * heads + head);
            stats[0] = max_or_zero(tops[j]), stats[1] = totals[j] == 0 ? W(0) : 1 / totals[j];
        }
    }
}

// Adds a tile of the scores' gradients to this block's own column of `sums` [2 * reach + 1, heads].
// Each diagonal has one distance, and the first of those that share a row of the bias adds them all.
template <class T, class W> DEVICE void add_to_bias(
    const Task<T>& task, W* sums, const W (&slopes)[SHARE], int start
) {
    constexpr int DIAGONALS = OWN + OTHER - 1;
    __shared__ W cells[OWN][OTHER], totals[DIAGONALS];
    int own = threadIdx.x, first = task.distance(task.place + OWN - 1, start);
    for (int j = 0; j < SHARE; ++j) cells[own / 32 * SHARE + j][own % 32] = slopes[j];
    __syncthreads();
    if (own < DIAGONALS) {
        W total = 0;
        for (int row = 0, column = own - (OWN - 1); row < OWN; ++row, ++column)
            if (0 <= column && column < OTHER) total += cells[row][column];
        totals[own] = total;
    }
    __syncthreads();
    Int row = task.bias_row(first + own);
    if (own >= DIAGONALS || (own && task.bias_row(first + own - 1) == row)) return;
    W total = 0;
    for (int at = own; at < DIAGONALS && task.bias_row(first + at) == row; ++at) total += totals[at];
    sums[row * task.heads + task.head] += total;
}

// The first backward pass. It also fills `overlaps` [query rows, heads] with g . out, and adds to
// `d_bias` [tiles, 2 * reach + 1, heads], if that is given. No sum has two writers.
template <class T> __global__ void __launch_bounds__(BOUNDS(3)) attend_queries_backward(
    T* d_query, Wide<T>* d_bias, Wide<T>* overlaps, const T* out, const T* g, const Wide<T>* saved,
    const T* query, const T* key, const T* value, SHAPE_PARAMETERS
) {
    typedef Wide<T> W;
    Task<T> task(false, SHAPE_ARGUMENTS);
    if (task.rows <= 0) return;
    int lane = threadIdx.x % 32, share = threadIdx.x / 32 * SHARE;
    int head = task.head, kv_head = head / (int(heads) / int(kv_heads));
    Int row = task.first_query + task.place;
    // In the order of `multiply`, so that a query that takes one value alone gets exactly no gradient.
    if (lane < SHARE && share + lane < task.rows) {
        Int at = (row + share + lane) * heads + head;
        W overlap = 0;
#pragma unroll 8
        for (int k = 0; k < value_width; ++k)
            overlap = fma(number(g[at * value_width + k]), number(out[at * value_width + k]), overlap);
        overlaps[at] = overlap;
    }
    for (int base = 0; base < width; base += BAND) {
        Band<T> band(Tile<T>(d_query, row, task.rows, heads, head, width), base);
        for (int start = task.begin; start < task.end; start += OTHER) {
            int others = smaller(task.end - start, int(OTHER));
            Tile<const T> keys(key, task.first_key + start, others, kv_heads, kv_head, width);
            Tile<const T> values(value, task.first_key + start, others, kv_heads, kv_head, value_width);
            W dots[SHARE], slopes[SHARE];
            multiply<T>(dots, Tile<const T>(query, row, task.rows, heads, head, width), keys);
            multiply<T>(slopes, Tile<const T>(g, row, task.rows, heads, head, value_width), values);
#pragma unroll
            for (int j = 0; j < SHARE; ++j)
                task.differentiate(dots[j], slopes[j], head, task.place + share + j, start + lane, saved, overlaps);
            if (d_bias && !base) add_to_bias(task, d_bias + task.tile * (2 * reach + 1) * heads, slopes, start);
            band.add(slopes, keys);
        }
        for (int j = 0; j < SHARE; ++j) band.rescale(j, task.scale);
        band.write();
    }
}

// The second backward pass. A block takes the query heads that share its head one after another.
template <class T> __global__ void __launch_bounds__(BOUNDS(3)) attend_keys_backward(
    T* d_key, T* d_value, const Wide<T>* overlaps, const T* g, const Wide<T>* saved,
    const T* query, const T* key, const T* value, SHAPE_PARAMETERS
) {
    typedef Wide<T> W;
    Task<T> task(true, SHAPE_ARGUMENTS);
    if (task.rows <= 0) return;
    int lane = threadIdx.x % 32, share = threadIdx.x / 32 * SHARE, group = int(heads) / int(kv_heads);
    Int row = task.first_key + task.place;
    for (int base = 0; base < larger(width, value_width); base += BAND) {
        Band<T> for_keys(Tile<T>(d_key, row, task.rows, kv_heads, task.head, width), base);
        Band<T> for_values(Tile<T>(d_value, row, task.rows, kv_heads, task.head, value_width), base);
        for (int head = task.head * group; head < (task.head + 1) * group; ++head) {
            for (int start = task.begin; start < task.end; start += OTHER) {
                int others = smaller(task.end - start, int(OTHER));
                Tile<const T> queries(query, task.first_query + start, others, heads, head, width);
                Tile<const T> given(g, task.first_query + start, others, heads, head, value_width);
                W dots[SHARE], slopes[SHARE];
                multiply<T>(dots, Tile<const T>(key, row, task.rows, kv_heads, task.head, width), queries);
                multiply<T>(slopes, Tile<const T>(value, row, task.rows, kv_heads, task.head, value_width), given);
#pragma unroll
                for (int j = 0; j < SHARE; ++j)
                    task.differentiate(dots[j], slopes[j], head, start + lane, task.place + share + j, saved, overlaps);
                for_keys.add(slopes, queries);
                for_values.add(dots, given);
            }
        }
        for (int j = 0; j < SHARE; ++j) for_keys.rescale(j, task.scale);
        for_keys.write(), for_values.write();
    }
}
