// The attention sensor's pass on the CPU.
#include "sensors/attention/kernels.h"

#include <algorithm>
#include <array>
#include <type_traits>

#include "backend/cpu/parallel.h"

namespace aegis::attention {
namespace {

/// Rows that are summed in fp32 before the sums move to fp64.
constexpr int64_t kChunk = 64;
/// Rows are padded with zeros to whole vectors.
constexpr int kLanes = 16;

template <typename Real>
struct alignas(64) Sums {
  Real of[kSums * kMostChannels];
  uint32_t notes;
};

/// Up to `kChunk` queries of one head, or as many keys.
struct Chunk {
  const GroupViews& views;
  bool keys;
  int64_t head;
  int64_t first;
  int64_t end;
  int channels;
};

template <typename Stored, typename Real, typename Widen>
void widen_row(const void* from, int64_t count, Real* to, Widen widen) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) to[i] = widen(static_cast<const Stored*>(from)[i]);
}

/// Returns the row's notes, which only the pass in fp64 takes.
template <typename Real>
uint32_t load_row(const Chunk& chunk, int part, int64_t row, Real* to) {
  const Matrices& view = chunk.views[part];
  const void* from = view.address({chunk.head, row, 0});
  if (std::is_same_v<Real, float> && view.col_stride == 1 && view.dtype != DType::kFloat64) {
    // Heads interleave in memory, which puts a head's rows too far apart for the prefetcher.
    const auto* ahead =
        static_cast<const char*>(view.address({chunk.head, least(row + 8, view.rows - 1), 0}));
    for (int64_t byte = 0; byte < view.cols * size_of(view.dtype); byte += 64)
      __builtin_prefetch(ahead + byte);
    if (view.dtype == DType::kBFloat16) {
      widen_row<uint16_t>(from, view.cols, to, [](uint16_t bits) { return bf16_to_float(bits); });
    } else if (view.dtype == DType::kFloat16) {
      widen_row<uint16_t>(from, view.cols, to, [](uint16_t bits) { return fp16_to_float(bits); });
    } else {
      widen_row<float>(from, view.cols, to, [](float value) { return value; });
    }
    return 0;
  }
  uint32_t notes = 0;
  for (int64_t col = 0; col < view.cols; ++col) {
    const double value = view.value({chunk.head, row, col});
    if constexpr (std::is_same_v<Real, double>)
      notes |= note_if_bad(part, value) | note_if_huge(part, value);
    to[col] = static_cast<Real>(value);
  }
  return notes;
}

template <typename Real>
void sum_chunk(const Chunk& chunk, const Weights<Real> weights, Sums<Real>& sums) {
  const int channels = chunk.channels;
  for (int sum = 0; sum < kSums; ++sum) std::fill_n(sums.of + sum * kMostChannels, channels, 0);
  sums.notes = 0;
  alignas(64) Real rows[4][kMostChannels] = {};
  const auto parts = chunk.keys ? std::array{kK, kDK, kV, kDV} : std::array{kQ, kDQ, kO, kDO};
  for (int64_t row = chunk.first; row < chunk.end; ++row) {
    for (int i = 0; i < 4; ++i) sums.notes |= load_row(chunk, parts[i], row, rows[i]);
    if (chunk.keys) {
#pragma omp simd
      for (int c = 0; c < channels; ++c)
        add_key(sums.of + c, kMostChannels, weights, rows[0][c], rows[1][c], rows[2][c],
                rows[3][c]);
      continue;
    }
    Real dot = 0;
    Real squares = 0;
#pragma omp simd reduction(+ : dot, squares)
    for (int c = 0; c < channels; ++c) {
      const Real product = rows[2][c] * rows[3][c];
      dot += product;
      squares += product * product;
    }
    const auto lse = static_cast<Real>(chunk.views[kLse].value({chunk.head, row, 0}));
    const QueryRow<Real> shared(weights, lse, dot, squares);
    sums.notes |= shared.notes;
#pragma omp simd
    for (int c = 0; c < channels; ++c) {
      add_query(sums.of + c, kMostChannels, weights, shared, rows[0][c], rows[1][c], rows[2][c],
                rows[3][c]);
    }
  }
}

template <typename Real>
void add_chunk(const Sums<Real>& sums, int channels, Sums<double>& total) {
  for (int first = 0; first < kSums * kMostChannels; first += kMostChannels) {
#pragma omp simd
    for (int c = 0; c < channels; ++c) total.of[first + c] += sums.of[first + c];
  }
  total.notes |= sums.notes;
}

/// Adds the chunk to the total, unless it is out of the range of fp32.
inline bool add_in_fp32(const Chunk& chunk, const Weights<float>& weights, Sums<double>& total) {
  Sums<float> sums;
  sum_chunk(chunk, weights, sums);
  int out = 0;
#pragma omp simd reduction(| : out)
  for (int c = 0; c < chunk.channels; ++c) out |= out_of_range(sums.of + c, kMostChannels) ? 1 : 0;
  if (out == 0) add_chunk(sums, chunk.channels, total);
  return out == 0;
}

// Flattening compiles the whole pass for the wider instruction set, and leaves no shared copy.
#ifdef __x86_64__
[[gnu::target("avx512f,avx512bw,avx512dq,avx512vl,fma"),
  gnu::flatten]] bool add_with_avx512(const Chunk& chunk, const Weights<float>& weights,
                                      Sums<double>& total) {
  return add_in_fp32(chunk, weights, total);
}

[[gnu::target("avx2,fma"), gnu::flatten]] bool add_with_avx2(const Chunk& chunk,
                                                             const Weights<float>& weights,
                                                             Sums<double>& total) {
  return add_in_fp32(chunk, weights, total);
}
#endif

auto fastest_pass() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    return add_with_avx512;
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return add_with_avx2;
#endif
  return add_in_fp32;
}

Scores score_group(const Ticket& ticket, const Group& group, const Outbox& outbox) {
  static const auto add = fastest_pass();
  const Problem& problem = ticket.problem;
  const GroupViews views = problem.views(group);
  const Weights<float> weights(problem, group, ticket.rounding);
  const auto channels = static_cast<int>(round_up(problem.channels(), kLanes));
  Sums<double> total{};
  for (const bool keys : {false, true}) {
    const Matrices& shape = views[keys ? kK : kQ];
    for (int64_t head = 0; head < shape.batch; ++head) {
      for (int64_t first = 0; first < shape.rows; first += kChunk) {
        const Chunk chunk{views, keys, head, first, least(first + kChunk, shape.rows), channels};
        if (add(chunk, weights, total)) continue;
        Sums<double> sums;
        sum_chunk(chunk, Weights<double>(problem, group, ticket.rounding), sums);
        add_chunk(sums, channels, total);
      }
    }
  }
  Scores scores;
  for (int identity = 0; identity < kIdentities; ++identity) {
    const double tolerance = tolerance_of(identity, group, ticket.rounding);
    for (int c = 0; c < channels; ++c) {
      const double score = score_of(total.of + c, kMostChannels, identity, tolerance);
      scores.of[identity] = std::max(scores.of[identity], score);
    }
  }
  scores.qualify(ticket, total.notes, outbox);
  return scores;
}

class CpuKernels final : public Kernels {
 public:
  explicit CpuKernels(Backend& backend) : backend_(backend) {}

  void check(const Ticket& ticket, GroupRange range, Stream stream) override {
    const Outbox outbox = backend_.outbox();
    const std::vector<Scores> scores = score_on_cpu(ticket, range, outbox);
    const auto flagged = std::ranges::count_if(
        scores, [&](const Scores& group) { return group.worst() > ticket.widening; });
    if (flagged == 0) return;
    const auto worst = std::ranges::max_element(scores, {}, &Scores::worst);
    const Group group = ticket.problem.group(range.first + (worst - scores.begin()));
    const GroupViews source = ticket.problem.views(group);
    const Outbox::Claim claim =
        outbox.claim(SensorId::kAttention, ticket.keep_evidence ? source.evidence_bytes() : 0);
    if (claim.letter == nullptr) return;
    if (ticket.keep_evidence && claim.evidence != nullptr) {
      GroupViews copy = source;
      copy.move_to(claim.evidence);
      for (int part = 0; part < kParts; ++part) {
        if (source[part].present()) backend_.copy(copy[part], source[part], stream);
      }
    }
    Outbox::post(claim, Flag{ticket, group, *worst, flagged});
  }

 private:
  Backend& backend_;
};

}  // namespace

std::vector<Scores> score_on_cpu(const Ticket& ticket, GroupRange range, const Outbox& outbox) {
  const Problem& problem = ticket.problem;
  std::vector<Scores> scores(range.count);
  const int64_t elements = problem.batch * problem.heads * problem.queries * problem.width;
  cpu::parallel_for(range.count, 4 * elements, [&](int64_t index) {
    scores[index] = score_group(ticket, problem.group(range.first + index), outbox);
  });
  return scores;
}

std::unique_ptr<Kernels> make_cpu_kernels(Backend& backend) {
  return std::make_unique<CpuKernels>(backend);
}

}  // namespace aegis::attention
