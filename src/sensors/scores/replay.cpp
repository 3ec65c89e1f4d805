// Runs a saved block of scores, or a saved head group, through the fused kernels again.
#include "sensors/scores/replay.h"

#include "core/text.h"
#include "preflight/host_matrices.h"
#include "preflight/series.h"
#include "sensors/attention/call.h"
#include "sensors/scores/lane.h"

namespace aegis {
namespace scores {
namespace {

using namespace attention;  // NOLINT(google-build-using-namespace)

/// Healthy residuals stay below the widest tolerance of a training run.
constexpr double kWrongScore = 16;

/// Tensors lie in the bundle. V and dO are absent from that of a block.
struct SavedCall {
  explicit SavedCall(const StoredBundle& bundle) {
    constexpr int64_t kMostPositions = 1 << 20;
    constexpr double kMostScores = 0x1p36;
    const Json& json = bundle.description.at("call");
    rule.scale = json.at("scale").get<double>();
    rule.right = json.at("causal").get<bool>() ? 0 : -1;
    first_query = bounded_integer(json.value("first_query", Json(0)), 0, kMostPositions, "the first query");
    for (const Part part : {kQ, kK, kV, kDO}) views.parts[part] = bundle.tensor(kPartNames[part]);
    const Matrices& q = views[kQ];
    const Matrices& k = views[kK];
    const auto alike = [](const Matrices& a, const Matrices& b) {
      return a.present() && a.dtype == b.dtype && a.batch == b.batch && a.rows == b.rows && a.cols == b.cols;
    };
    const bool inputs_fit = q.present() && k.present() && q.size() > 0 && k.size() > 0 && size_of(q.dtype) == 2 &&
                            k.dtype == q.dtype && (q.cols == 64 || q.cols == 128) && k.cols == q.cols && k.batch == 1;
    const bool rest_fits = whole_group() ? alike(views[kV], k) && alike(views[kDO], q) && first_query == 0
                                         : q.batch == 1 && q.rows <= kBlockQueries && first_query % kBlockQueries == 0;
    if (!inputs_fit || !rest_fits || !std::isnormal(static_cast<float>(rule.scale)) || rule.scale < 0)
      throw BadBundle("its tensors do not make a call of fused attention");
    if (static_cast<double>(q.batch * (first_query + q.rows)) * static_cast<double>(k.rows) > kMostScores)
      throw BadBundle("its head group is too large");
  }

  [[nodiscard]] bool whole_group() const { return views[kV].present() || views[kDO].present(); }

  AttentionRule rule;
  int64_t first_query = 0;
  GroupViews views;
};

Json show(const StoredBundle& bundle) {
  const DType dtype = SavedCall(bundle).views[kQ].dtype;
  const Json& finding = bundle.description.at("finding");
  const auto whole = [](const Json& value) {
    return bounded_integer(value, 0, INT64_MAX, "a number in the finding");
  };
  Json elements = Json::array();
  for (const Json& element : finding.at("elements")) {
    if (elements.size() == Score::kMostListed) break;
    const auto tensor = element.at("tensor").get<std::string>();
    const DType type = tensor == "S" || tensor == kPartNames[kLse] ? DType::kFloat32 : dtype;
    // Values that are not finite are stored as text.
    const auto bits = [&](const Json& value) {
      return bits_of(value.is_string() ? parse_number<double>(value.get<std::string>()).value_or(NAN) : value.get<double>(), type);
    };
    elements.push_back(element_json({whole(element.at("head")), whole(element.at("row")), whole(element.at("col"))},
                                    type, bits(element.at("reference")), bits(element.at("observed"))));
    elements.back()["tensor"] = tensor;
  }
  const int64_t count = whole(finding.at("wrong_elements"));
  return {{"wrong_elements", count}, {"beyond_round_off", count}, {"elements", elements}};
}

/// A run is wrong if its passes disagree with each other or with the first run, or an identity fails.
void exercise(Station& station, const Lane& lane, const SavedCall& saved, int exponent, const Pace& pace, Score& score) {
  const LoneGroup group = LoneGroup::for_block(lane, saved.views[kQ], saved.views[kK], saved.first_query, saved.rule);
  for (const Part part : {kQ, kK, kV, kDO}) {
    const Matrices& source = saved.views[part];
    if (!source.present()) continue;
    // Scaling Q up and K down leaves the scores as they were, and works other bits of the units.
    const int shift = part == kQ ? exponent : part == kK ? -exponent : 0;
    const HostMatrices scaled(source);
    for_each_position(source, [&](Position at) {
      store_value(scaled.view().address(at), source.dtype, std::ldexp(source.value(at), shift));
    });
    const int64_t first = part == kQ ? saved.first_query : 0;
    station.upload(group.view(part).part({0, first, 0}, source.batch, source.rows, source.cols), scaled.view());
  }
  Probe probe(lane, group.problem(), Probe::Copy::kWait);
  std::optional<uint64_t> usual;
  for (int64_t runs = 0; pace(runs); ++runs) {
    const int core = station.begin_run();
    probe.run(lane);
    const Assessment found = probe.assessment();
    if (!usual && found.mismatches == 0) usual = probe.last_forward();
    const double worst = saved.whole_group() && exponent == 0 ? found.identities.worst() : 0;
    if (!is_finite(worst)) score.doubt = "the sums of the identities are not finite";
    const bool wrong = found.mismatches > 0 || probe.last_forward() != usual || (is_finite(worst) && worst > kWrongScore);
    ++score.runs;
    if (wrong) ++score.wrong_runs;
    if (wrong && core >= 0) ++score.cores[core];
  }
}

TestResult run(const StoredBundle& bundle, Station& station, const ReplayOptions& options) {
  const SavedCall saved(bundle);
  Host& host = *station.bench().host;
  const auto kernels = station.on_gpu() ? scores::make_cuda_kernels(station.backend(), host) : scores::make_cpu_kernels(station.backend());
  if (!kernels) return {Status::kSkipped, "this device has no fused attention kernels"};
  const Lane lane{station.backend(), *kernels, host, station.stream()};
  std::vector<Series> all;
  for (const int exponent : exponents_for(saved.views[kQ].dtype)) {
    all.push_back({{{"shape", saved.whole_group() ? "group" : "block"}, {"exponent", exponent}},
                   exponent == 0,
                   [&, exponent](const Pace& pace, Score& score) { exercise(station, lane, saved, exponent, pace, score); }});
  }
  return run_series(station, "replay", all, options.seconds, options.runs);
}

}  // namespace
}  // namespace scores

const Replayer kScoresReplayer{scores::show, scores::run};

}  // namespace aegis
