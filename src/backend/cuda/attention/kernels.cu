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

struct GroupResult {
  Scores scores;
  uint32_t notes;
};

struct ScoreParams {
  Ticket ticket;
  SliceSums table;
  GroupResult* results;
};

struct FlagParams {
  Ticket ticket;
  GroupRange range;
  Outbox outbox;
  GroupResult* results;
};

/// A CTA for each identity of each group, and a thread for each channel.
__global__ void __launch_bounds__(kThreads) score_kernel(const __grid_constant__ ScoreParams p) {
  static_assert(kThreads >= kMostChannels);
  __shared__ double worst[kThreads];
  __shared__ uint32_t notes[kThreads];
  if (!is_drawn(p.ticket.draw)) return;
  const SliceSums& table = p.table;
  const auto channel = static_cast<int>(threadIdx.x);
  const auto identity = static_cast<int>(blockIdx.x % kIdentities);
  const int64_t index = blockIdx.x / kIdentities;
  const Group group = p.ticket.problem.group(table.range.first + index);
  const int64_t first = index * table.slices;
  const auto slices =
      static_cast<int>(table.slices_for(p.ticket.problem, group.queries, group.keys));
  uint32_t noted = 0;
  for (int slice = channel; slice < slices; slice += kThreads) noted |= table.notes[first + slice];
  // Laid out as those of the first identity.
  double sums[kSums] = {};
  if (channel < table.channels) {
#pragma unroll 16
    for (int slice = 0; slice < slices; ++slice) {
      const double* own = table.sums_of(first + slice) + identity * table.channels + channel;
#pragma unroll
      for (int i = 0; i < kSums; i += kIdentities) sums[i] += own[i * table.channels];
    }
  }
  worst[channel] = score_of(sums, 1, 0, tolerance_of(identity, group, p.ticket.rounding));
  notes[channel] = noted;
  for (int half = kThreads / 2; half > 0; half /= 2) {
    __syncthreads();
    if (channel >= half) continue;
    worst[channel] = fmax(worst[channel], worst[channel + half]);
    notes[channel] |= notes[channel + half];
  }
  if (channel != 0) return;
  p.results[index].scores.of[identity] = worst[0];
  if (identity == 0) p.results[index].notes = notes[0];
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
  for (int64_t i = threadIdx.x; i < p.range.count; i += kThreads) {
    GroupResult& result = p.results[i];
    result.scores.qualify(ticket, result.notes, p.outbox);
    over |= result.scores.worst() > widening;
  }
  if (__syncthreads_or(over) == 0) return;

  Outbox::Claim claim;
  int64_t flagged = 0;
  if (threadIdx.x == 0) {
    worst = 0;
    for (int64_t i = 0; i < p.range.count; ++i) {
      flagged += p.results[i].scores.worst() > widening ? 1 : 0;
      if (p.results[i].scores.worst() > p.results[worst].scores.worst()) worst = i;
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
  Flag flag{ticket, group, p.results[worst].scores, flagged};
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
                       range.count * sizeof(GroupResult) +
                           slots * (kSums * table.channels * sizeof(double) + sizeof(uint32_t)));
    auto* results = static_cast<GroupResult*>(memory.get());
    table.sums = reinterpret_cast<double*>(results + range.count);
    table.notes = reinterpret_cast<uint32_t*>(table.sums_of(slots));

    const ContextScope scope(context_);
    for (int64_t done = 0; done < range.count; done += at_once) {
      table.range = {range.first + done, least(at_once, range.count - done)};
      launch_attention_sums(ticket, table, stream);
      launch_grid(score_kernel, table.range.count * kIdentities, stream,
                  {ticket, table, results + done});
    }
    launch_grid(flag_kernel, 1, stream, {ticket, range, backend_.outbox(), results});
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
