#include "sensors/scores/lane.h"

#include <stdexcept>

#include "core/text.h"
#include "sensors/attention/call.h"

namespace aegis::scores {
namespace {

using namespace attention;  // NOLINT(google-build-using-namespace)

constexpr int64_t kWord = sizeof(uint64_t);
constexpr Draw kEverything{0, 1};

/// What the backward pass and the comparison write, one after the other.
struct Tables {
  Tables(uint64_t* words, const Problem& problem)
      : scores(words),
        sums(reinterpret_cast<double*>(scores + Ledger::slots(problem))),
        assessments(reinterpret_cast<Assessment*>(sums + problem.groups() * kSums * problem.width)),
        notes(reinterpret_cast<uint32_t*>(assessments + problem.groups())) {}

  uint64_t* scores;
  double* sums;
  Assessment* assessments;
  uint32_t* notes;
};

/// Rows of a packed call that belong to no sequence are not written.
void clear_if_packed(const Lane& lane, const Problem& problem, std::initializer_list<Part> parts) {
  if (!problem.packed()) return;
  for (const Part part : parts) {
    const TensorView result = tensor_of(problem, part, lane.backend.device());
    lane.backend.fill(result.data, 0, result.span_bytes(), lane.stream);
  }
}

}  // namespace

int64_t table_words(const Problem& problem) {
  constexpr int64_t kPerGroup = ceil_div(sizeof(Assessment) + sizeof(uint32_t), kWord);
  return Ledger::slots(problem) + problem.groups() * (kSums * problem.width + kPerGroup);
}

Judgement judgement_of(const Ticket& ticket, Draw draw, uint64_t* ledger, uint64_t* tables) {
  const Tables at(tables, ticket.problem);
  return {ticket,         draw, Ledger::at(ledger, ticket.problem), at.scores, at.sums, at.notes,
          at.assessments, {}};
}

std::shared_ptr<uint64_t> Lane::zeros(int64_t words) const {
  auto memory = std::static_pointer_cast<uint64_t>(host.allocate(backend.device(), words * kWord));
  backend.fill(memory.get(), 0, words * kWord, stream);
  return memory;
}

void Lane::forward(const Call& call, uint64_t* ledger) const {
  clear_if_packed(*this, call.problem, {kO, kLse});
  kernels.forward({call, ledger != nullptr ? Ledger::at(ledger, call.problem) : Ledger{}}, stream);
}

void Lane::backward(const Call& call, uint64_t* tables) const {
  clear_if_packed(*this, call.problem, {kDQ, kDK, kDV});
  if (tables == nullptr) return kernels.backward({call}, stream);
  const Tables at(tables, call.problem);
  kernels.backward({call, at.scores, at.sums, at.notes}, stream);
}

KernelSet::KernelSet(std::shared_ptr<Host> host)
    : own_(std::make_unique<Own>()),
      devices_(own_->devices),
      host_(*host),
      warnings_(own_->warnings) {
  own_->host = std::move(host);
}

Kernels* KernelSet::find(Device device) {
  Backend* backend = devices_.get(device);
  if (backend == nullptr) return nullptr;
  Entry& entry = entries_[Devices::slot(device)];
  std::call_once(entry.once, [&] {
    try {
      entry.kernels = device.kind == DeviceKind::kCpu ? scores::make_cpu_kernels(*backend)
                                                      : scores::make_cuda_kernels(*backend, host_);
    } catch (const std::exception& error) {
      warnings_.warn("the fused attention kernels could not be loaded", error.what());
    }
  });
  return entry.kernels.get();
}

Lane KernelSet::lane(Device device) {
  Kernels* kernels = find(device);
  if (kernels == nullptr)
    throw std::invalid_argument(concat("fused attention has no kernels for ", to_string(device)));
  return {*devices_.get(device), *kernels, host_, host_.stream(device)};
}

Probe::Probe(const Lane& lane, const Problem& problem, Copy copy)
    : ticket_{problem, lane.kernels.arithmetic()},
      copy_(copy),
      words_(copy == Copy::kWait ? std::pmr::get_default_resource()
                                 : &lane.backend.shared_memory()) {
  constexpr int64_t kMostShared = int64_t{1} << 20;
  const int64_t words = Ledger::words(problem) + table_words(problem);
  if (copy == Copy::kEnqueue && words * kWord > kMostShared)
    throw std::runtime_error("the head group is too long");
  words_.resize(words);
}

void Probe::run(const Lane& lane, const Strike& in_forward, const Strike& in_backward,
                const Problem* original) {
  const Problem& problem = ticket_.problem;
  const int64_t words = std::ssize(words_);
  const auto memory = lane.zeros(words);
  lane.forward({problem, kEverything, in_forward}, memory.get());
  lane.backward({problem, kEverything, in_backward, original},
                memory.get() + Ledger::words(problem));
  if (copy_ == Copy::kWait)
    return lane.backend.download(words_.data(), memory.get(), words * kWord, lane.stream);
  lane.backend.copy(Matrices::dense(words_.data(), DType::kFloat64, 1, 1, words),
                    Matrices::dense(memory.get(), DType::kFloat64, 1, 1, words), lane.stream);
}

Assessment Probe::assessment() {
  const Problem& problem = ticket_.problem;
  const Judgement judgement =
      judgement_of(ticket_, kEverything, words_.data(), words_.data() + Ledger::words(problem));
  Assessment all;
  for (int64_t index = 0; index < problem.groups(); ++index)
    all.merge(assess(judgement, index, 0, 1));
  return all;
}

LoneGroup::LoneGroup(const Lane& lane, const Matrices& q, const Matrices& k,
                     const AttentionRule& rule) {
  Attention call;
  call.rule = rule;
  for (int part = 0; part < kParts; ++part) {
    if (part == kBias) continue;
    const Matrices& like = Problem::by_key(part) ? k : q;
    TensorView& tensor = call.*kMembers[part] = TensorView::dense(
                             nullptr, part == kLse ? DType::kFloat32 : q.dtype,
                             {1, like.batch, like.rows, part == kLse ? 1 : q.cols});
    tensor.data = memory_.emplace_back(lane.zeros(ceil_div(tensor.span_bytes(), kWord))).get();
  }
  problem_ = problem_of(call);
}

LoneGroup LoneGroup::for_block(const Lane& lane, Matrices q, const Matrices& k, int64_t first_query,
                               const AttentionRule& rule) {
  q.rows += first_query;
  return {lane, q, k, rule};
}

}  // namespace aegis::scores
