// Attention on packed sequences, in tiles: no score is ever stored, and nothing is padded.
//
// A block owns OWN rows (queries, or keys in the second backward pass) of one sequence and one
// head. It loops over the rows of the other side, OTHER at a time. Each warp holds SHARE of the
// block's rows, and each lane handles one row of the other side.

constexpr int SHARE = 4, WARPS = 4, OWN = SHARE * WARPS, OTHER = 32, COLUMNS = 64;

// Some rows of one head of an array [rows, heads * width].
template <class T> struct Tile {
    T* x;
    Int pitch, width;
    int rows;

    DEVICE Tile(T* array, Int row, int rows, Int heads, Int head, Int width)
        : x(array + (row * heads + head) * width), pitch(heads * width), width(width), rows(rows) {}
};

// The dot products of this warp's own rows with this lane's other row.
template <class T> DEVICE void multiply(T (&dots)[SHARE], Tile<const T> own, Tile<const T> other) {
    __shared__ __align__(16) T ours[COLUMNS][OWN + SHARE];
    __shared__ T theirs[OTHER][COLUMNS + 1];
    int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    for (int j = 0; j < SHARE; ++j) dots[j] = 0;
    for (Int base = 0; base < own.width; base += COLUMNS) {
        int columns = smaller(own.width - base, Int(COLUMNS));
        __syncthreads();
        for (int k = lane; k < columns; k += 32) {
#pragma unroll
            for (int row = warp; row < OWN; row += WARPS)
                ours[k][row] = row < own.rows ? own.x[row * own.pitch + base + k] : T(0);
#pragma unroll
            for (int row = warp; row < OTHER; row += WARPS)
                theirs[row][k] = row < other.rows ? other.x[row * other.pitch + base + k] : T(0);
        }
        __syncthreads();
        if (warp * SHARE >= own.rows) continue;
#pragma unroll 8
        for (int k = 0; k < columns; ++k) {
            T value = theirs[lane][k];
#pragma unroll
            for (int j = 0; j < SHARE; ++j) dots[j] += ours[k][warp * SHARE + j] * value;
        }
    }
}

// out = out * keep + weights @ other, for this warp's rows. For the first tile, `out` is only
// written.
template <class T> DEVICE void accumulate(
    Tile<T> out, const T (&keep)[SHARE], const T (&weights)[SHARE], Tile<const T> other, bool is_first
) {
    __shared__ __align__(16) T posted[WARPS][OTHER][SHARE];
    int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    if (warp * SHARE >= out.rows) return;
    __syncwarp();
    for (int j = 0; j < SHARE; ++j) posted[warp][lane][j] = weights[j];
    __syncwarp();
    for (Int column = lane; column < out.width; column += 32) {
        T sums[SHARE] = {};
#pragma unroll 8
        for (int row = 0; row < other.rows; ++row) {
            T value = other.x[row * other.pitch + column];
#pragma unroll
            for (int j = 0; j < SHARE; ++j) sums[j] += posted[warp][row][j] * value;
        }
#pragma unroll
        for (int j = 0; j < SHARE; ++j) {
            if (warp * SHARE + j >= out.rows) break;
            T& cell = out.x[(warp * SHARE + j) * out.pitch + column];
            cell = is_first ? sums[j] : cell * keep[j] + sums[j];
        }
    }
}

#define SHAPE_PARAMETERS \
    const Int* query_offsets, const Int* key_offsets, Int count, Int heads, Int width, \
    Int value_width, Int causal, double scale, const Int* random_key, double rate, \
    Int longest_query, Int longest_key
#define SHAPE_ARGUMENTS \
    query_offsets, key_offsets, count, heads, width, value_width, causal, scale, random_key, rate, \
    longest_query, longest_key

// The tile that a block works on. The tiles of sequence s start at index offsets[s] / OWN + s.
struct Task {
    Int head, place, first_query, queries, first_key, keys, lead, first_weight, weight_pitch;
    int rows;  // rows in this block's tile; 0 or less if it has none
    Random random;
    double rate;

    DEVICE Task(bool owns_keys, SHAPE_PARAMETERS) : random(random_key), rate(rate) {
        const Int* offsets = owns_keys ? key_offsets : query_offsets;
        Int tile = blockIdx.x / heads, low = 0, high = count;
        while (high - low > 1) {
            Int middle = (low + high) / 2;
            if (offsets[middle] / OWN + middle <= tile) low = middle; else high = middle;
        }
        head = blockIdx.x % heads, place = (tile - offsets[low] / OWN - low) * OWN;
        first_query = query_offsets[low], queries = query_offsets[low + 1] - first_query;
        first_key = key_offsets[low], keys = key_offsets[low + 1] - first_key;
        rows = smaller((owns_keys ? keys : queries) - place, Int(OWN));
        lead = causal ? keys - queries : keys;  // query q sees the keys up to q + lead
        first_weight = (low * heads + head) * longest_query * longest_key, weight_pitch = longest_key;
    }

    DEVICE bool sees(Int query, Int key) const {
        return query < queries && key < keys && key <= query + lead;
    }
    DEVICE Int keys_seen() const { return larger(Int(0), smaller(keys, place + rows + lead)); }
    template <class T> DEVICE T dropout(Int query, Int key) const {
        if (!rate) return 1;
        return random.keeps(first_weight + query * weight_pitch + key, rate) ? keep_scale(rate) : 0;
    }
};

// `saved` [query rows, heads, 2] gets each softmax's maximum and the inverse of its sum.
template <class T> __global__ void attend(
    T* out, T* saved, const T* query, const T* key, const T* value, SHAPE_PARAMETERS
) {
    Task task(false, SHAPE_ARGUMENTS);
    if (task.rows <= 0) return;
    int lane = threadIdx.x % 32, share = threadIdx.x / 32 * SHARE;
    Int row = task.first_query + task.place, end = task.keys_seen();
    T tops[SHARE], totals[SHARE], weights[SHARE], keep[SHARE];
    for (int j = 0; j < SHARE; ++j) tops[j] = -infinity<T>(), totals[j] = 0;
    for (Int start = 0; start == 0 || start < end; start += OTHER) {
        int others = smaller(end - start, Int(OTHER));
        multiply<T>(weights, {query, row, task.rows, heads, task.head, width},
                    {key, task.first_key + start, others, heads, task.head, width});
#pragma unroll
        for (int j = 0; j < SHARE; ++j) {
            Int place = task.place + share + j;
            T score = task.sees(place, start + lane) ? weights[j] * T(scale) : -infinity<T>();
            T top = larger(tops[j], warp_reduce(MAX, score)), weight = exp(score - max_or_zero(top));
            T earlier = totals[j] * exp(tops[j] - max_or_zero(top));
            tops[j] = top, totals[j] = earlier + warp_reduce(SUM, weight);
            T inverse = totals[j] == 0 ? T(0) : 1 / totals[j];
            keep[j] = earlier * inverse;
            weights[j] = weight * inverse * task.dropout<T>(place, start + lane);
        }
        accumulate<T>({out, row, task.rows, heads, task.head, value_width}, keep, weights,
                      {value, task.first_key + start, others, heads, task.head, value_width}, !start);
    }
#pragma unroll
    for (int j = 0; j < SHARE; ++j) {
        if (lane || share + j >= task.rows) break;
        T* own = saved + 2 * ((row + share + j) * heads + task.head);
        own[0] = max_or_zero(tops[j]), own[1] = totals[j] == 0 ? T(0) : 1 / totals[j];
    }
}

// Runs twice: for the queries, which also fills `overlaps` [query rows, heads] with g . out, and
// then for the keys and values. Each row is written by one warp, so no atomics are needed.
template <class T> __global__ void attend_backward(
    T* d_own, T* d_value, Int owns_keys, T* overlaps, const T* g, const T* out, const T* saved,
    const T* query, const T* key, const T* value, SHAPE_PARAMETERS
) {
    Task task(owns_keys, SHAPE_ARGUMENTS);
    if (task.rows <= 0) return;
    int lane = threadIdx.x % 32, share = threadIdx.x / 32 * SHARE;
    Int row = (owns_keys ? task.first_key : task.first_query) + task.place;
    for (int j = share; !owns_keys && j < smaller(share + SHARE, task.rows); ++j) {
        Int at = (row + j) * heads + task.head;
        T overlap = 0;
        for (Int k = lane; k < value_width; k += 32)
            overlap += g[at * value_width + k] * out[at * value_width + k];
        overlap = warp_reduce(SUM, overlap);
        if (lane == 0) overlaps[at] = overlap;
    }
    Int begin = owns_keys ? smaller(larger(task.place - task.lead, Int(0)), task.queries) : 0;
    Int end = owns_keys ? task.queries : task.keys_seen();
    const T keep[SHARE] = {1, 1, 1, 1};
    for (Int start = begin; start == begin || start < end; start += OTHER) {
        int others = smaller(end - start, Int(OTHER));
        Int other_row = (owns_keys ? task.first_query : task.first_key) + start;
        Tile<const T> scored(owns_keys ? query : key, other_row, others, heads, task.head, width);
        Tile<const T> mixed(owns_keys ? g : value, other_row, others, heads, task.head, value_width);
        T weights[SHARE], d_scores[SHARE];
        multiply<T>(weights, {owns_keys ? key : query, row, task.rows, heads, task.head, width}, scored);
        multiply<T>(d_scores, {owns_keys ? value : g, row, task.rows, heads, task.head, value_width}, mixed);
#pragma unroll
        for (int j = 0; j < SHARE; ++j) {
            Int own = task.place + share + j, other = start + lane;
            Int query_at = owns_keys ? other : own, key_at = owns_keys ? own : other;
            if (task.sees(query_at, key_at)) {
                Int at = (task.first_query + query_at) * heads + task.head;
                T weight = exp(weights[j] * T(scale) - saved[2 * at]) * saved[2 * at + 1];
                T dropout = task.dropout<T>(query_at, key_at);
                d_scores[j] = weight * (d_scores[j] * dropout - overlaps[at]) * T(scale);
                weights[j] = weight * dropout;
            } else {
                d_scores[j] = weights[j] = 0;
            }
        }
        bool is_first = start == begin;
        accumulate<T>({d_own, row, task.rows, heads, task.head, width}, keep, d_scores, scored, is_first);
        if (owns_keys)
            accumulate<T>({d_value, row, task.rows, heads, task.head, value_width}, keep, weights,
                          mixed, is_first);
    }
}
