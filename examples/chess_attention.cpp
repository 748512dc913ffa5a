// One attention layer of the chess network, with no Python, checked against plain doubles.
//
//   python -m tuner --quick --kernel mma --kernel simt --out tuned \
//       --shape batch=64,heads=24,q_len=64,head_dim=32,dtype=fp16,mask=bias
//   python -m tuner export tuned --format source --out attention_tuner
//   nvcc -arch=native -std=c++17 -O2 -Iattention_tuner attention_tuner/*.cu \
//       examples/chess_attention.cpp -o chess_attention
//   ./chess_attention 1 64 300
#include <cuda_fp16.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

#include "attention_tuner_launch.h"

namespace {

constexpr int kSquares = 64, kHeads = 24, kHeadDim = 32;
constexpr double kTolerance = 4e-3;  // four steps of fp16 at the largest output, which is 2

void require(cudaError_t error) {
  if (error == cudaSuccess) return;
  std::fprintf(stderr, "Error: %s\n", cudaGetErrorString(error));
  std::exit(1);
}

// Random values in memory that both the CPU and the GPU can read.
class Tensor {
 public:
  Tensor(size_t size, std::mt19937& random) {
    require(cudaMallocManaged(reinterpret_cast<void**>(&data), size * sizeof(__half)));
    std::uniform_real_distribution<float> values(-2, 2);
    for (size_t i = 0; i < size; ++i) data[i] = __float2half(values(random));
  }
  Tensor(const Tensor&) = delete;
  ~Tensor() { cudaFree(data); }

  double operator[](size_t index) const { return __half2float(data[index]); }

  __half* data;
};

// Q, K, V and the output are [batch, squares, heads, dim]; the bias is [batch, heads, 64, 64].
struct Layer {
  Layer(int batch, std::mt19937 random)
      : batch(batch),
        query(row(batch, 0, 0), random),
        key(row(batch, 0, 0), random),
        value(row(batch, 0, 0), random),
        output(row(batch, 0, 0), random),
        bias(bias_row(batch, 0, 0), random) {}

  static size_t row(size_t position, int head, int square) {
    return ((position * kSquares + square) * kHeads + head) * kHeadDim;
  }
  static size_t bias_row(size_t position, int head, int square) {
    return ((position * kHeads + head) * kSquares + square) * kSquares;
  }

  int batch;
  Tensor query, key, value, output, bias;
};

void attend(Layer& layer, cudaStream_t stream) {
  attention_tuner::Problem problem{layer.batch, kHeads, kSquares, kHeadDim};
  problem.mask = attention_tuner::Mask::bias;

  attention_tuner::Args args(problem);
  args.query = layer.query.data;
  args.key = layer.key.data;
  args.value = layer.value.data;
  args.mask = layer.bias.data;
  args.output = layer.output.data;
  require(attention_tuner::launch(args, stream));
}

// The largest error in one row of the output; infinite if a value is not a number.
double row_error(const Layer& layer, int position, int head, int square) {
  const size_t own = Layer::row(position, head, square);
  double sum = 0, expected[kHeadDim] = {}, error = 0;
  for (int other = 0; other < kSquares; ++other) {
    const size_t theirs = Layer::row(position, head, other);
    double product = 0;
    for (int i = 0; i < kHeadDim; ++i) product += layer.query[own + i] * layer.key[theirs + i];
    const double bias = layer.bias[Layer::bias_row(position, head, square) + other];
    const double weight = std::exp(product / std::sqrt(kHeadDim) + bias);
    sum += weight;
    for (int i = 0; i < kHeadDim; ++i) expected[i] += weight * layer.value[theirs + i];
  }
  for (int i = 0; i < kHeadDim; ++i) {
    const double gap = std::abs(layer.output[own + i] - expected[i] / sum);
    error = std::isnan(gap) ? INFINITY : std::max(error, gap);
  }
  return error;
}

// Over every head of every position, and a different four squares of each.
double largest_error(const Layer& layer) {
  double error = 0;
  for (int position = 0; position < layer.batch; ++position) {
    for (int head = 0; head < kHeads; ++head) {
      for (int square = (position + head) % 16; square < kSquares; square += 16) {
        error = std::max(error, row_error(layer, position, head, square));
      }
    }
  }
  return error;
}

}  // namespace

int main(int count, char** words) {
  std::vector<int> batches;
  for (int i = 1; i < count; ++i) batches.push_back(std::atoi(words[i]));
  if (batches.empty() || *std::min_element(batches.begin(), batches.end()) < 1) {
    std::fprintf(stderr, "Usage: %s BATCH_SIZE...\n", words[0]);
    return 2;
  }
  cudaStream_t stream;
  require(cudaStreamCreate(&stream));
  bool passed = true;
  for (int batch : batches) {
    Layer layer(batch, std::mt19937(batch));
    attend(layer, stream);
    require(cudaStreamSynchronize(stream));
    const double error = largest_error(layer);
    std::printf("batch %d: largest error %.2e, %s\n", batch, error,
                error <= kTolerance ? "passed" : "FAILED");
    passed = passed && error <= kTolerance;
  }
  return passed ? 0 : 1;
}
