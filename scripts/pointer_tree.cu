/* The GPU baseline: AdaQL in CUDA, with one thread for each seed and one launch for a whole run.
 *
 * The problem is that of pointer_tree.c with one ambulance: uniform calls, move weight 0.25,
 * horizon 5, bonus 0.5. A C++ compiler builds the same code for one CPU core.
 *
 *   nvcc -O3 -arch=native pointer_tree.cu -o pointer_tree
 *   c++ -O3 -x c++ pointer_tree.cu -o pointer_tree
 *   ./pointer_tree SEEDS EPISODES
 *
 * It prints JSON: the shortest time of REPEAT_COUNT runs, and each seed's mean return over the
 * last tenth of its episodes.
 */
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <vector>

#ifdef __CUDACC__
#define DEVICE __device__ __forceinline__
#else
#define DEVICE inline
#endif

constexpr int HORIZON = 5, REPEAT_COUNT = 3, THREADS_PER_BLOCK = 32;
constexpr int MAX_EPISODES = 1 << 22, MAX_DEPTH = 12;  // A cell splits after 4^depth visits.
constexpr float MOVE_WEIGHT = .25f, BONUS = .5f;

// The two children of a node that cover the same states: its lower and its upper actions. One
// 16-byte load reads both. A split appends two pairs, for the lower and the upper states.
struct alignas(16) Pair {
    float q[2];
    uint16_t children[2];  // The index of the first pair of children, or 0 for a leaf.
    uint16_t action_index;  // Of the lower child, among the 2^depth intervals of actions.
    uint16_t depth;
};

struct Tree {
    Pair *pairs;  // pairs[0] holds the root, and a sibling that is never selected.
    int *visit_counts;  // Two for each pair. A search does not read them.
};

struct Leaf {
    int index, action_index, depth;  // index = 2 * pair index + side
    float q;
};

// PCG-RXS-M-XS, which needs only 32-bit arithmetic. Each seed has its own odd increment.
struct Generator {
    uint32_t state, increment;

    DEVICE float draw_uniform() {
        state = state * 747796405u + increment;
        uint32_t word = (state >> ((state >> 28) + 4) ^ state) * 277803737u;
        return ((word >> 22 ^ word) >> 8) * 0x1p-24f;
    }
};

DEVICE Leaf find_best_leaf(const Pair *pairs, float state) {
    uint32_t state_bits = uint32_t(state * 0x1p24f) << 8;  // The top bit selects a half at depth 1.
    uint16_t pending[MAX_DEPTH];
    int pending_count = 0, index = 0;
    Leaf best = {0, 0, 0, -INFINITY};
    for (;;) {
        Pair pair = pairs[index];
        int state_half = state_bits << pair.depth >> 31, next_index = 0;
        for (int side = 0; side < 2; side++) {
            if (pair.children[side]) {
                if (next_index) pending[pending_count++] = next_index;
                next_index = pair.children[side] + state_half;
            } else if (pair.q[side] > best.q) {
                best = {2 * index + side, pair.action_index + side, pair.depth, pair.q[side]};
            }
        }
        if (!next_index && !pending_count) return best;
        index = next_index ? next_index : pending[--pending_count];
    }
}

// Move `leaf` towards `target`, and split it if it is due. Return the tree's new pair count.
DEVICE int update_leaf(Tree tree, int pair_count, Leaf leaf, float target) {
    int visit_count = ++tree.visit_counts[leaf.index];
    float step_size = (HORIZON + 1.f) / (HORIZON + visit_count);
    float q = leaf.q + step_size * (target + BONUS / sqrtf(visit_count) - leaf.q);
    Pair &parent = tree.pairs[leaf.index / 2];
    parent.q[leaf.index % 2] = q;
    if (visit_count < 1 << 2 * leaf.depth) return pair_count;
    parent.children[leaf.index % 2] = pair_count;
    Pair children = {{q, q}, {0, 0}, uint16_t(2 * leaf.action_index), uint16_t(leaf.depth + 1)};
    tree.pairs[pair_count] = tree.pairs[pair_count + 1] = children;
    for (int i = 0; i < 4; i++) tree.visit_counts[2 * pair_count + i] = visit_count;
    return pair_count + 2;
}

// The most pairs that `episode_count` visits can create: shallow splits need the fewest visits.
int compute_capacity(int episode_count) {
    int split_count = 1, remaining_visits = episode_count - 1;
    for (int cell_count = 4; remaining_visits > 0; cell_count *= 4) {
        int visits_per_split = cell_count / 4 * 3;  // A child inherits the other quarter.
        int level_splits = std::min(cell_count, remaining_visits / visits_per_split);
        split_count += level_splits;
        remaining_visits -= level_splits * visits_per_split;
        if (level_splits < cell_count) break;
    }
    return 1 + 2 * split_count;
}

struct Job {
    int seed_count, episode_count, capacity;
    Pair *pairs;  // [seed_count, HORIZON, capacity]
    int *visit_counts;  // [seed_count, HORIZON, 2 * capacity]
    float *final_returns;  // [seed_count]
};

DEVICE void train_seed(Job job, int seed) {
    Generator generator = {seed * 0x9E3779B9u, 2u * seed + 1};
    Tree trees[HORIZON];
    int pair_counts[HORIZON], final_count = (job.episode_count + 9) / 10;
    for (int h = 0; h < HORIZON; h++) {
        size_t offset = (size_t(seed) * HORIZON + h) * job.capacity;
        trees[h] = {job.pairs + offset, job.visit_counts + 2 * offset};
        trees[h].pairs[0] = {{HORIZON, -INFINITY}, {0, 0}, 0, 0};
        trees[h].visit_counts[0] = 0, pair_counts[h] = 1;
    }
    double final_total = 0;
    for (int remaining = job.episode_count; remaining > 0; remaining--) {
        float state = .5f, episode_return = 0;
        Leaf leaf = find_best_leaf(trees[0].pairs, state);
#pragma unroll
        for (int h = 0; h < HORIZON; h++) {
            float action = (leaf.action_index + generator.draw_uniform()) / (1 << leaf.depth);
            float call = generator.draw_uniform();
            float reward =
                1 - MOVE_WEIGHT * fabsf(state - action) - (1 - MOVE_WEIGHT) * fabsf(action - call);
            Leaf next_leaf = h + 1 < HORIZON ? find_best_leaf(trees[h + 1].pairs, call) : Leaf{};
            float target = reward + fminf(HORIZON, next_leaf.q);
            pair_counts[h] = update_leaf(trees[h], pair_counts[h], leaf, target);
            state = call, leaf = next_leaf, episode_return += reward;
        }
        if (remaining <= final_count) final_total += episode_return;
    }
    job.final_returns[seed] = final_total / final_count;
}

#ifdef __CUDACC__
void check_status(cudaError_t status) {
    if (status != cudaSuccess) fprintf(stderr, "CUDA: %s\n", cudaGetErrorString(status)), exit(1);
}

template <class T> T *allocate_array(size_t length) {
    T *array;
    check_status(cudaMalloc(&array, length * sizeof(T)));
    return array;
}

__global__ void train_kernel(Job job) {
    int seed = blockIdx.x * blockDim.x + threadIdx.x;
    if (seed < job.seed_count) train_seed(job, seed);
}

void train_seeds(Job job, float *final_returns) {
    train_kernel<<<(job.seed_count - 1) / THREADS_PER_BLOCK + 1, THREADS_PER_BLOCK>>>(job);
    check_status(cudaGetLastError());
    size_t byte_count = job.seed_count * sizeof(float);
    check_status(cudaMemcpy(final_returns, job.final_returns, byte_count, cudaMemcpyDeviceToHost));
}
#else
template <class T> T *allocate_array(size_t length) { return new T[length]; }

void train_seeds(Job job, float *final_returns) {
    job.final_returns = final_returns;
    for (int seed = 0; seed < job.seed_count; seed++) train_seed(job, seed);
}
#endif

int main(int argc, char **argv) {
    int seed_count = argc == 3 ? atoi(argv[1]) : 0, episode_count = argc == 3 ? atoi(argv[2]) : 0;
    if (seed_count < 1 || episode_count < 1 || episode_count > MAX_EPISODES) {
        fprintf(stderr, "usage: pointer_tree SEEDS EPISODES (1 to %d)\n", MAX_EPISODES);
        return 2;
    }
    Job job = {seed_count, episode_count, compute_capacity(episode_count)};
    size_t pair_count = size_t(seed_count) * HORIZON * job.capacity;
    job.pairs = allocate_array<Pair>(pair_count);
    job.visit_counts = allocate_array<int>(2 * pair_count);
    job.final_returns = allocate_array<float>(seed_count);

    std::vector<float> final_returns(seed_count);
    double seconds = INFINITY;
    for (int repeat = 0; repeat < REPEAT_COUNT; repeat++) {
        auto start = std::chrono::steady_clock::now();
        train_seeds(job, final_returns.data());
        std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
        seconds = fmin(seconds, elapsed.count());
    }
    printf("{\"seconds\": %g, \"final_returns\": [", seconds);
    for (int seed = 0; seed < seed_count; seed++) printf(seed ? ",%f" : "%f", final_returns[seed]);
    puts("]}");
}
