// The backward pass as its definition reads, in fp32 with a bias. FAULT names one thing to break.
#include <omp.h>

#include <cmath>
#include <string_view>
#include <vector>

#include "common/backward_args.h"

#define TEXT(name) #name
#define EXPANDED(name) TEXT(name)
#define BROKEN(name) (std::string_view(EXPANDED(FAULT)) == #name)

namespace {

template <typename Strides>
float* row_of(const void* tensor, const Strides& strides, int batch, int head, int row) {
  return (float*)tensor + batch * strides.batch + head * strides.head + row * strides.row;
}

double dot(const float* left, const float* right) {
  double sum = 0;
  for (int i = 0; i < HEAD_DIM; ++i) sum += 1.0 * left[i] * right[i];
  return sum;
}

// Calls visit(batch, head, row) for each row of a tensor.
template <typename Visit>
void for_rows(int batches, int heads, int rows, const Visit& visit) {
  for (int index = 0; index < batches * heads * rows; ++index) {
    visit(index / rows / heads, index / rows % heads, index % rows);
  }
}

// Two threads each read the sum, add their half, and write it back.
void add_without_a_lock(float& sum, double term) {
#pragma omp parallel num_threads(2)
  {
    const float before = sum;
#pragma omp barrier
    sum = before + term / omp_get_num_threads();
  }
}

}  // namespace

#define ROW(tensor, head, row) row_of(args.tensor, args.tensor##_strides, batch, head, row)

extern "C" void attention(const BackwardArgs* pointer, int) {
  const BackwardArgs& args = *pointer;
  const int group = args.heads / args.kv_heads;
  static int launches = 0;
  const bool is_second = launches++ % 2, backwards = BROKEN(adds_in_any_order) && is_second;
  const bool races = BROKEN(races) || (BROKEN(races_at_times) && is_second);
  static std::vector<double> query_sums;
  if (!BROKEN(keeps_a_stale_sum)) query_sums.clear();
  query_sums.resize(args.batch * args.heads * args.q_len * HEAD_DIM);

  for_rows(args.batch, args.kv_heads, args.kv_len, [&](int batch, int head, int key) {
    if (BROKEN(leaves_unseen_keys) && key < args.band_first) return;
    for (int i = 0; i < HEAD_DIM; ++i) {
      ROW(key_gradient, head, key)[i] = ROW(value_gradient, head, key)[i] = 0;
    }
  });
  for_rows(args.batch, args.heads, args.q_len, [&](int batch, int head, int row) {
    for (int key = 0; key < args.kv_len; ++key) {
      ROW(mask_gradient, head, row)[key * args.mask_gradient_strides.key] = 0;
    }
  });

  for_rows(args.batch, args.heads, args.q_len, [&](int batch, int head, int row) {
    if (backwards) row = args.q_len - 1 - row;
    const int kv_head = head / group, flat = (batch * args.heads + head) * args.q_len + row;
    const float *query = ROW(query, head, row), *d_output = ROW(output_gradient, head, row);
    const auto bias = [&](int key) { return ROW(mask, head, row)[key * args.mask_strides.key]; };
    const int first = std::max(row + args.band_first, 0);
    const int end =
        args.lse[flat] == -INFINITY ? 0 : std::min(row + args.band_last + 1, args.kv_len);
    double delta = dot(d_output, ROW(output, head, row));
    if (args.lse_gradient && !BROKEN(ignores_the_lse_gradient)) delta -= args.lse_gradient[flat];
    int ties = 0;
    for (int key = first; key < end; ++key)
      ties += bias(key) < -1e30 && bias(key) == args.lse[flat];
    if (ties == 0 || BROKEN(trusts_a_huge_lse)) ties = 1;

    for (int key = first; key < end; ++key) {
      if (BROKEN(drops_a_block) && row / 64 == 9 && key / 64 == 8) continue;
      const double score = args.scale * dot(query, ROW(key, kv_head, key)) + bias(key);
      const double weight = std::exp(score - args.lse[flat]) / ties;
      const double d_score = weight * (dot(d_output, ROW(value, kv_head, key)) - delta);
      float& d_bias = ROW(mask_gradient, head, row)[key * args.mask_gradient_strides.key];
      d_bias = BROKEN(overwrites_a_broadcast_bias) ? d_score : d_bias + d_score;
      for (int i = 0; i < HEAD_DIM; ++i) {
        query_sums[flat * HEAD_DIM + i] += args.scale * d_score * ROW(key, kv_head, key)[i];
        if (BROKEN(misses_a_head_of_a_group) && head % group == 3) continue;
        ROW(key_gradient, kv_head, key)[i] += args.scale * d_score * query[i];
        float& d_value = ROW(value_gradient, kv_head, key)[i];
        if (races && row == 0 && key < 8 && i == 0) {
          add_without_a_lock(d_value, weight * d_output[i]);
        } else {
          d_value += weight * d_output[i];
        }
      }
    }
    for (int i = 0; i < HEAD_DIM; ++i) {
      ROW(query_gradient, head, row)[i] = query_sums[flat * HEAD_DIM + i];
    }
  });
}
