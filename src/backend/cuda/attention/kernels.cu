// The attention sensor on a GPU: sums for each slice, scores for each group, and at most one flag.
#include "sensors/attention/kernels.h"

#include "backend/cuda/attention/sums.h"
#include "backend/cuda/launch.cuh"
#include "backend/cuda/runs.cuh"

namespace aegis::attention {
namespace {

using namespace gpu;  // NOLINT(google-build-using-namespace)

/// Bounds the table of sums, to 25 MB for heads of 128 channels.
constexpr int64_t kMostSlots = 2048;

struct ScoreParams {
  Ticket ticket;
  SliceSums table;
  Outbox outbox;
  Scores* scores;
};

struct FlagParams {
  Ticket ticket;
  GroupRange range;
  Outbox outbox;
  const Scores* scores;
};

/// A CTA for each group, and a thread for each channel.
__global__ void __launch_bounds__(kThreads) score_kernel(const __grid_constant__ ScoreParams p) {
  static_assert(kThreads >= kMostChannels);
  __shared__ double worst[kIdentities][kThreads];
  if (!is_drawn(p.ticket.draw)) return;
  const SliceSums& table = p.table;
  const auto channel = static_cast<int>(threadIdx.x);
  const Group group = p.ticket.problem.group(table.range.first + blockIdx.x);
  const int64_t first = blockIdx.x * table.slices;
  const int64_t end = first + table.slices_for(p.ticket.problem, group.queries, group.keys);
  double sums[kSums] = {};
  uint32_t notes = 0;
  for (int64_t slot = first; slot < end && channel < table.channels; ++slot) {
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums[i] += table.sums_of(slot)[i * table.channels + channel];
    notes |= table.notes[slot];
  }
#pragma unroll
  for (int i = 0; i < kIdentities; ++i)
    worst[i][channel] = score_of(sums, 1, i, tolerance_of(i, group, p.ticket.rounding));
  for (int half = kThreads / 2; half > 0; half /= 2) {
    __syncthreads();
    for (int i = 0; i < kIdentities && channel < half; ++i)
      worst[i][channel] = fmax(worst[i][channel], worst[i][channel + half]);
  }
  if (channel != 0) return;
  Scores scores;
  for (int i = 0; i < kIdentities; ++i) scores.of[i] = worst[i][0];
  scores.qualify(p.ticket, notes, p.outbox);
  p.scores[blockIdx.x] = scores;
}

/// One CTA, which leaves at once if nothing is over its tolerance.
__global__ void __launch_bounds__(kThreads, 1) flag_kernel(const __grid_constant__ FlagParams p) {
  __shared__ int64_t worst;
  __shared__ std::byte* evidence;
  const Ticket& ticket = p.ticket;
  Draw* draw = ticket.draw;
  if (draw != nullptr && threadIdx.x == 0) draw->stop_clock();
  if (!is_drawn(draw)) return;
  const float widening = draw != nullptr ? draw->widening : ticket.widening;
  bool over = false;
  for (int64_t i = threadIdx.x; i < p.range.count; i += kThreads)
    over |= p.scores[i].worst() > widening;
  if (__syncthreads_or(over) == 0) return;

  Outbox::Claim claim;
  int64_t flagged = 0;
  if (threadIdx.x == 0) {
    worst = 0;
    for (int64_t i = 0; i < p.range.count; ++i) {
      flagged += p.scores[i].worst() > widening ? 1 : 0;
      if (p.scores[i].worst() > p.scores[worst].worst()) worst = i;
    }
    const GroupViews views = ticket.problem.views(ticket.problem.group(p.range.first + worst));
    claim = p.outbox.claim(SensorId::kAttention, ticket.keep_evidence ? views.evidence_bytes() : 0);
    evidence = ticket.keep_evidence ? claim.evidence : nullptr;
  }
  __syncthreads();
  const Group group = ticket.problem.group(p.range.first + worst);
  if (evidence != nullptr) {
    GroupViews copy = ticket.problem.views(group);
    copy.move_to(evidence);
    for (int part = 0; part < kParts; ++part) {
      if (copy[part].present())
        copy_share(copy[part], ticket.problem.view(part, group), threadIdx.x, kThreads);
    }
  }
  __threadfence_system();
  __syncthreads();
  if (claim.letter == nullptr) return;
  Flag flag{ticket, group, p.scores[worst], flagged};
  flag.ticket.widening = widening;
  if (draw != nullptr) flag.ticket.step = draw->step;
  Outbox::post(claim, flag);
}

const KernelLoader kLoader([] {
  preload(score_kernel);
  preload(flag_kernel);
});

class CudaKernels final : public Kernels {
 public:
  CudaKernels(Backend& backend, Host& host)
      : backend_(backend), host_(host), context_(backend.device().index) {}

  void check(const Ticket& ticket, GroupRange range, Stream stream) override {
    const Problem& problem = ticket.problem;
    const int64_t at_once = least(range.count, kMostSlots);
    SliceSums table{.range = {},
                    .slices = kMostSlots / at_once,
                    .channels = static_cast<int>(problem.channels())};
    table.slices = table.slices_for(problem, problem.queries, problem.keys);
    const int64_t slots = at_once * table.slices;
    const auto memory =
        host_.allocate(backend_.device(),
                       range.count * sizeof(Scores) +
                           slots * (kSums * table.channels * sizeof(double) + sizeof(uint32_t)));
    auto* scores = static_cast<Scores*>(memory.get());
    table.sums = reinterpret_cast<double*>(scores + range.count);
    table.notes = reinterpret_cast<uint32_t*>(table.sums_of(slots));

    const ContextScope scope(context_);
    for (int64_t done = 0; done < range.count; done += at_once) {
      table.range = {range.first + done, least(at_once, range.count - done)};
      launch_attention_sums(ticket, table, stream);
      launch_grid(score_kernel, table.range.count, stream,
                  {ticket, table, backend_.outbox(), scores + done});
    }
    launch_grid(flag_kernel, 1, stream, {ticket, range, backend_.outbox(), scores});
  }

 private:
  Backend& backend_;
  Host& host_;
  Context context_;
};

}  // namespace

std::unique_ptr<Kernels> make_cuda_kernels(Backend& backend, Host& host) {
  return std::make_unique<CudaKernels>(backend, host);
}

}  // namespace aegis::attention
