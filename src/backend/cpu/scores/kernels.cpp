// Fused attention on the CPU: shares the work among threads, and judges it.
#include <omp.h>

#include <algorithm>
#include <atomic>
#include <cfenv>

#include "backend/cpu/parallel.h"
#include "backend/cpu/scores/passes.h"
#include "sensors/scores/judge.h"

namespace aegis::scores {
namespace {

/// Gives every thread the same rounding and the same treatment of subnormal numbers. A program sets
/// those for one thread, and the passes may run a block on different ones.
class FixedEnvironment {
 public:
  FixedEnvironment() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
#ifdef __x86_64__
    constexpr uint32_t kFlushSubnormals = 0x8040;
    _mm_setcsr(_mm_getcsr() | kFlushSubnormals);
#endif
  }
  FixedEnvironment(const FixedEnvironment&) = delete;
  FixedEnvironment& operator=(const FixedEnvironment&) = delete;
  ~FixedEnvironment() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
};

int threads_for(const Problem& problem) {
  constexpr int64_t kLeastScores = 1 << 14;
  const bool small = problem.batch * problem.heads * problem.queries * problem.keys < kLeastScores;
  return small || cpu::is_forked() || omp_in_parallel() != 0 ? 1 : omp_get_max_threads();
}

/// Runs `work(index, memory)`. No result depends on the thread that computes it.
template <typename Work>
void share_out(int64_t count, int threads, int64_t words, const Work& work) {
  struct alignas(64) Line {
    float words[16];
  };
  threads = static_cast<int>(least(threads, count));
  const int64_t lines = ceil_div(words, 16);
  const auto memory = std::make_unique_for_overwrite<Line[]>(threads * lines);
  std::atomic<int64_t> next = 0;
  const auto serve = [&](int thread) {
    const FixedEnvironment environment;
    for (int64_t index = next++; index < count; index = next++)
      work(index, reinterpret_cast<float*>(&memory[thread * lines]));
  };
  if (threads == 1) return serve(0);
#pragma omp parallel num_threads(threads)
  serve(omp_get_thread_num());
}

int64_t words_for(const Problem& problem) {
  int64_t keys = 0;
  for (int64_t index = 0; index < problem.groups(); index += problem.kv_heads)
    keys = std::max(keys, problem.group(index).keys);
  return workspace_words(keys, problem.width);
}

const Passes& passes_for(DType dtype, const Passes& preferred) {
  if (dtype == DType::kBFloat16 || !preferred.bf16_only)
    return preferred;  // NOLINT(bugprone-return-const-ref-from-parameter): a member of the caller.
  return *std::ranges::find(available_passes(), false, &Passes::bf16_only);
}

class CpuKernels final : public Kernels {
 public:
  CpuKernels(Backend& backend, const Passes& passes) : backend_(backend), passes_(passes) {}

  [[nodiscard]] Arithmetic arithmetic() const override { return kCpuArithmetic; }

  void forward(const Forward& call, Stream /*stream*/) override {
    const Problem& problem = call.problem;
    const Passes& passes = passes_for(problem.dtype(), passes_);
    const int threads = threads_for(problem);
    // Each share of a group packs its keys again, so there are no more than balance needs.
    const int64_t shares = threads == 1 ? 1 : ceil_div(2 * int64_t{threads}, problem.groups());
    share_out(problem.groups() * shares, threads, words_for(problem),
              [&](int64_t index, float* memory) {
                passes.forward(call, index / shares, index % shares, shares, memory);
              });
  }

  void backward(const Backward& call, Stream /*stream*/) override {
    const Problem& problem = call.problem;
    const Passes& passes = passes_for(problem.dtype(), passes_);
    share_out(problem.groups(), threads_for(problem), words_for(problem),
              [&](int64_t index, float* memory) { passes.backward(call, index, memory); });
  }

  void judge(const Judgement& judgement, Stream stream) override {
    bool any = false;
    for (int64_t index = 0; index < judgement.ticket.problem.groups(); ++index) {
      judgement.assessments[index] = qualify(judgement, index, assess(judgement, index, 0, 1));
      any |= flagged(judgement, index);
    }
    if (!any) return;
    const Flag flag = choose(judgement);
    const Outbox::Claim claim = judgement.outbox.claim(SensorId::kScores, evidence_bytes(flag));
    if (claim.letter == nullptr) return;
    if (claim.evidence != nullptr) {
      const attention::GroupViews source = evidence_of(flag);
      attention::GroupViews copy = source;
      copy.move_to(claim.evidence);
      for (int part = 0; part < attention::kParts; ++part) {
        if (source[part].present()) backend_.copy(copy[part], source[part], stream);
      }
    }
    Outbox::post(claim, flag);
  }

 private:
  Backend& backend_;
  const Passes& passes_;
};

}  // namespace

std::unique_ptr<Kernels> make_cpu_kernels(Backend& backend, const Passes& passes) {
  return std::make_unique<CpuKernels>(backend, passes);
}

std::unique_ptr<Kernels> make_cpu_kernels(Backend& backend) {
  return make_cpu_kernels(backend, available_passes().front());
}

std::vector<float> scores_on_cpu(const Matrices& q, const Matrices& k) {
  std::vector<float> scores(q.rows * k.rows);
  share_out(1, 1, workspace_words(kTile, q.cols), [&](int64_t /*index*/, float* memory) {
    passes_for(q.dtype, available_passes().front()).scores(q, k, scores.data(), memory);
  });
  return scores;
}

}  // namespace aegis::scores
