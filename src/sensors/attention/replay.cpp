// Runs a saved head group again, once in each sample of a batch.
#include "sensors/attention/replay.h"

#include <algorithm>
#include <unordered_map>

#include "core/json_number.h"
#include "core/text.h"
#include "preflight/host_matrices.h"
#include "preflight/series.h"
#include "sensors/attention/call.h"
#include "sensors/attention/reference.h"

namespace aegis {
namespace attention {
namespace {

/// Products in one pass over the scores. The reference takes minutes for this many.
constexpr double kMostWork = 0x1p36;
constexpr int64_t kMostBatchBytes = int64_t{256} << 20;
/// The longest run of keys that a kernel gives to one SM.
constexpr int64_t kKeysPerSm = 128;
constexpr size_t kMostRemembered = 1024;

/// The bundle's group as a call with one sample, whose tensors lie in the bundle.
Attention read_call(const StoredBundle& bundle) {
  const Json& json = bundle.description.at("call");
  Attention call;
  call.op = bundle.description.at("finding").at("op").get_ref<const std::string&>().c_str();
  call.rule.scale = json.at("scale").get<double>();
  call.rule.softcap = json.at("softcap").get<double>();
  call.rule.left = bounded_integer(json.at("left"), INT32_MIN, int64_t{1} << 40, "the window");
  call.rule.right = bounded_integer(json.at("right"), INT32_MIN, int64_t{1} << 40, "the window");
  call.rule.align_ends = json.at("align_ends").get<bool>();
  for (int part = 0; part < kParts; ++part) {
    const Matrices saved = bundle.tensor(kPartNames[part]);
    if (!saved.present()) {
      if (part == kBias) continue;
      throw BadBundle(concat("tensor ", kPartNames[part], " is missing"));
    }
    call.*kMembers[part] =
        TensorView::dense(saved.data, saved.dtype, {1, saved.batch, saved.rows, saved.cols});
  }
  for (const int dim : {1, 2}) {
    if (call.bias.shape[dim] != 1) continue;
    call.bias.shape[dim] = call.q.shape[dim];
    call.bias.strides[dim] = 0;
  }
  if (call.k.shape[1] != 1 || obstacle(call) != nullptr)
    throw BadBundle("its tensors do not make one head group of attention");
  if (static_cast<double>(bundle.tensor("Q").size() * call.k.shape[2]) > kMostWork)
    throw BadBundle("its head group is too large for the reference");
  return call;
}

Json to_json(const WrongElement& element, DType dtype) {
  Json json = element_json(element.at, dtype, bits_of(element.reference, dtype),
                           bits_of(element.observed, dtype));
  json["tensor"] = kPartNames[element.part];
  return json;
}

/// The reference takes time with the square of the bundle's size, so this trusts the finding.
Json show(const StoredBundle& bundle) {
  const DType dtype = read_call(bundle).q.dtype;
  return saved_elements(bundle.description.at("finding"), dtype);
}

/// One series of runs, with V and dO scaled, which leaves the softmax as it was.
class GroupExercise {
 public:
  GroupExercise(Station& station, const Attention& saved, int exponent)
      : station_(station), host_call_(saved), call_(saved) {
    const GroupViews source = problem_of(saved).views(problem_of(saved).group(0));
    const int64_t tiles = ceil_div(source[kK].rows, kKeysPerSm);
    const int64_t wanted = ceil_div(2 * int64_t{station.backend().identity().sms}, tiles);
    batch_ = std::max<int64_t>(least(wanted, kMostBatchBytes / source.evidence_bytes()), 1);
    for (int part = 0; part < kParts; ++part) {
      if (!source[part].present()) continue;
      const Matrices& copy = (host_[part] = HostMatrices(source[part])).view();
      const int shift = part == kV || part == kDO ? exponent / 2 : 0;
      for_each_position(copy, [&](Position at) {
        store_value(copy.address(at), copy.dtype, std::ldexp(source[part].value(at), shift));
      });
      (host_call_.*kMembers[part]).data = copy.data;
      TensorView& view = call_.*kMembers[part];
      view.device = station.bench().device;
      view.shape[0] = batch_;
      memory_[part] = station.bench().host->allocate(view.device, batch_ * copy.dense_bytes());
      view.data = memory_[part].get();
      for (int64_t index = 0; part < kO && index < batch_; ++index)
        station.upload(sample(part, index), copy);
    }
    ticket_ = ticket_for(host_call_);
    ticket_.rounding = ticket_for(call_).rounding;
  }

  void run(const Pace& pace, Score& score) {
    for (int64_t runs = 0; pace(runs); ++runs) {
      const int core = station_.begin_run();
      for (int part = kO; part < kParts; ++part) {
        station_.backend().fill(memory_[part].get(), 0xFF,
                                batch_ * host_[part].view().dense_bytes(), station_.stream());
      }
      station_.bench().attention(call_);
      plant_fault();
      bool wrong = false;
      for (int64_t index = 0; index < batch_ && !wrong; ++index) wrong = is_wrong(index, score);
      ++score.runs;
      if (wrong) ++score.wrong_runs;
      if (wrong && core >= 0) ++score.cores[core];
    }
  }

 private:
  [[nodiscard]] Matrices sample(int part, int64_t index) const {
    Matrices view = host_[part].view();
    view.data = static_cast<std::byte*>(memory_[part].get()) + index * view.dense_bytes();
    return view;
  }

  void plant_fault() {
    Injector& injector = station_.injector();
    if (!injector.aims_at("attention")) return;
    for (const Part part : {kO, kDQ, kDK, kDV}) {
      const auto shot = injector.due(kPartNames[part], station_.runs() - 1);
      if (!shot) continue;
      const Matrices result = sample(part, 0);
      const Target target{result, {}, result.dtype, hash_of(part)};
      if (const auto fault = injector.aim(*shot, target, station_.backend(), station_.stream()))
        station_.backend().spoil(result, *fault, station_.stream());
    }
  }

  /// The reference is slow, so it sees each result once. A GPU sums dQ with atomics, and gives
  /// other bits each time: there dQ goes back to the reference only when an identity fails.
  bool is_wrong(int64_t index, Score& score) {
    for (int part = kO; part < kParts; ++part) {
      const Matrices& copy = host_[part].view();
      station_.backend().download(copy.data, sample(part, index).data, copy.dense_bytes(),
                                  station_.stream());
    }
    const bool flagged = score_on_cpu(ticket_, {0, 1}, scratch_->outbox())[0].worst() > 1;
    uint64_t digest = 0;
    for (int part = kO; part < kParts; ++part) {
      if (part == kDQ && station_.on_gpu() && !flagged) continue;
      const Matrices& copy = host_[part].view();
      digest =
          hash_of(digest, digest_of(Matrices::dense(copy.data, copy.dtype, 1, 1, copy.size())));
    }
    if (const auto known = judged_.find(digest); known != judged_.end()) return known->second;

    const Problem& problem = ticket_.problem;
    const Comparison comparison = compare_with_reference(problem.views(problem.group(0)),
                                                         problem.rule, ticket_.rounding, true);
    // Disagreeing everywhere while the identities hold is the mark of a wrong reference.
    const bool misfit = comparison.widespread && !flagged;
    if (misfit || comparison.foreign_statistics)
      score.doubt = "the reference does not describe what this device's kernel computes";
    const bool wrong = comparison.total() > 0 && !misfit;
    for (const WrongElement& element : comparison.listed) {
      if (wrong && score.elements.size() < Score::kMostListed)
        score.elements.push_back(to_json(element, problem.dtype()));
    }
    if (judged_.size() < kMostRemembered) judged_[digest] = wrong;
    return wrong;
  }

  Station& station_;
  /// One sample in host memory, and the batch on the device.
  Attention host_call_;
  Attention call_;
  HostMatrices host_[kParts];
  std::shared_ptr<void> memory_[kParts];
  int64_t batch_ = 1;
  Ticket ticket_;
  /// Takes the tallies of the identities, which are scored on the CPU.
  std::unique_ptr<Backend> scratch_ = make_cpu_backend(kArenaPage);
  std::unordered_map<uint64_t, bool> judged_;
};

TestResult run(const StoredBundle& bundle, Station& station, const ReplayOptions& options) {
  if (!station.bench().attention) return {Status::kSkipped, kNoKernel};
  const Attention saved = read_call(bundle);
  std::vector<Series> all;
  for (const int exponent : exponents_for(saved.q.dtype)) {
    all.push_back({{{"shape", "group"}, {"exponent", exponent / 2 * 2}},
                   exponent == 0,
                   [&, exponent](const Pace& pace, Score& score) {
                     GroupExercise(station, saved, exponent).run(pace, score);
                   }});
  }
  return run_series(station, "replay", all, options.seconds, options.runs);
}

}  // namespace

Json saved_elements(const Json& finding, DType dtype) {
  const auto whole = [](const Json& value) {
    return bounded_integer(value, 0, INT64_MAX, "a number in the finding");
  };
  Json elements = Json::array();
  for (const Json& element : finding.at("elements")) {
    if (elements.size() == Score::kMostListed) break;
    const auto tensor = element.at("tensor").get<std::string>();
    const DType type = tensor == "S" || tensor == kPartNames[kLse] ? DType::kFloat32 : dtype;
    elements.push_back(element_json(
        {whole(element.at("head")), whole(element.at("row")), whole(element.at("col"))}, type,
        bits_of(number_in(element.at("reference")), type),
        bits_of(number_in(element.at("observed")), type)));
    elements.back()["tensor"] = tensor;
  }
  const int64_t count = whole(finding.at("wrong_elements"));
  return {{"wrong_elements", count}, {"beyond_round_off", count}, {"elements", elements}};
}

}  // namespace attention

const Replayer kAttentionReplayer{attention::show, attention::run};

}  // namespace aegis
