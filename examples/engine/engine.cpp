// A small chess network on the cpu kernel: 64 squares attend to each other, with a learnt bias.
//
//   engine selftest   compares the network's answers with those of plain attention
//   engine bench      prints positions a second through the whole network
#include <omp.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>
#include <string>
#include <vector>

// TILE_Q, NBATCH_FA, TILES and Q_VECTORS come from the build command.
#define DTYPE DTYPE_FP32
#define MASK MASK_BIAS
#define HEAD_DIM 32
#define V_HEAD_DIM 32
#define SOFTCAP 0
#define DOT_BF16 0
#include "cpu/attention.cpp"

constexpr int kBatch = 16, kLayers = 4, kSquares = 64, kHeads = 8, kWidth = kHeads * HEAD_DIM;
constexpr int kWarmUps = 2, kRepeats = 15;

using Tensor = std::vector<float>;  // activations are [batch, square, head, HEAD_DIM]
using Attention = void (*)(const AttentionArgs*, int threads);

Tensor random_tensor(int size, float deviation) {
  static std::mt19937 generator;
  std::normal_distribution<float> normal(0, deviation);
  Tensor tensor(size);
  for (float& value : tensor) value = normal(generator);
  return tensor;
}

// To stay small, this network projects with one weight a channel where a real one has a matrix.
struct Layer {
  Tensor to_query = random_tensor(kWidth, 1), to_key = random_tensor(kWidth, 1);
  Tensor to_value = random_tensor(kWidth, 0.5f);
  Tensor bias = random_tensor(kHeads * kSquares * kSquares, 1);
};

void project(const Tensor& input, const Tensor& weights, Tensor& output) {
  for (size_t row = 0; row < input.size(); row += kWidth) {
#pragma omp simd
    for (int i = 0; i < kWidth; ++i) output[row + i] = input[row + i] * weights[i];
  }
}

struct Network {
  Layer layers[kLayers];
  Tensor query = Tensor(kBatch * kSquares * kWidth), key = query, value = query, mixed = query;

  Tensor operator()(Tensor squares, Attention attention) {
    AttentionArgs args{query.data(), key.data(), value.data(), mixed.data()};
    args.query_strides = {kSquares * kWidth, HEAD_DIM, kWidth};
    args.key_strides = args.value_strides = args.output_strides = args.query_strides;
    args.mask_strides = {0, kSquares * kSquares, kSquares, 1};
    args.batch = kBatch;
    args.heads = args.kv_heads = kHeads;
    args.q_len = args.kv_len = args.band_last = kSquares;
    args.band_first = -kSquares;
    args.scale = 1 / std::sqrt(float{HEAD_DIM});
    for (const Layer& layer : layers) {
      project(squares, layer.to_query, query);
      project(squares, layer.to_key, key);
      project(squares, layer.to_value, value);
      args.mask = layer.bias.data();
      attention(&args, omp_get_max_threads());
#pragma omp simd
      for (size_t i = 0; i < squares.size(); ++i) squares[i] += mixed[i];
    }
    return squares;
  }
};

void plain_attention(const AttentionArgs* args, int) {
  for (int row = 0; row < kBatch * kSquares * kHeads; ++row) {
    const int head = row % kHeads, square = row / kHeads % kSquares;
    const int first_key = (row - square * kHeads) * HEAD_DIM;
    const float* query = static_cast<const float*>(args->query) + row * HEAD_DIM;
    const float* bias =
        static_cast<const float*>(args->mask) + (head * kSquares + square) * kSquares;
    double total = 0, sums[HEAD_DIM] = {};
    for (int j = 0; j < kSquares; ++j) {
      const float* key = static_cast<const float*>(args->key) + first_key + j * kWidth;
      const float* value = static_cast<const float*>(args->value) + first_key + j * kWidth;
      const double product = std::inner_product(query, query + HEAD_DIM, key, 0.0);
      const double weight = std::exp(product * args->scale + bias[j]);
      total += weight;
      for (int i = 0; i < HEAD_DIM; ++i) sums[i] += weight * value[i];
    }
    float* output = static_cast<float*>(args->output) + row * HEAD_DIM;
    for (int i = 0; i < HEAD_DIM; ++i) output[i] = sums[i] / total;
  }
}

int selftest(Network& network, const Tensor& boards) {
  const Tensor ours = network(boards, attention_cpu), plain = network(boards, plain_attention);
  int wrong = 0;
  for (size_t i = 0; i < ours.size(); ++i) wrong += !(std::abs(ours[i] - plain[i]) < 1e-3f);
  std::printf("%d of %zu outputs are wrong\n", wrong, ours.size());
  return wrong > 0;
}

int bench(Network& network, const Tensor& boards) {
  std::vector<double> ms;
  for (int repeat = -kWarmUps; repeat < kRepeats; ++repeat) {
    const auto start = std::chrono::steady_clock::now();
    network(boards, attention_cpu);
    const std::chrono::duration<double, std::milli> took = std::chrono::steady_clock::now() - start;
    if (repeat >= 0) ms.push_back(took.count());
  }
  std::sort(ms.begin(), ms.end());
  const double mean = std::accumulate(ms.begin(), ms.end(), 0.0) / kRepeats;
  double squares = 0;
  for (double time : ms) squares += (time - mean) * (time - mean);
  const double sdev = std::sqrt(squares / (kRepeats - 1)), per_ms = 1000.0 * kBatch;
  std::printf("attention: tiled kernel, tile_q %d, nbatch_fa %d\n", TILE_Q, NBATCH_FA);
  std::printf("batch size: %d, mean nps: %.0f, mean ms: %.3f, sdev: %.3f, cv: %.3f, ", kBatch,
              per_ms / mean, mean, sdev, sdev / mean);
  std::printf("max nps: %.0f, median nps: %.0f, min nps: %.0f\n", per_ms / ms.front(),
              per_ms / ms[kRepeats / 2], per_ms / ms.back());
  return 0;
}

int main(int count, char** words) {
  const std::string command = count == 2 ? words[1] : "";
  Network network;
  const Tensor boards = random_tensor(kBatch * kSquares * kWidth, 1);
  if (command == "selftest") return selftest(network, boards);
  if (command == "bench") return bench(network, boards);
  std::fprintf(stderr, "usage: engine selftest|bench\n");
  return 2;
}
