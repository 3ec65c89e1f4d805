// Runs a saved block of scores, or a saved head group, through the fused kernels again.
#include "sensors/scores/replay.h"

#include <algorithm>

#include "preflight/host_matrices.h"
#include "preflight/series.h"
#include "sensors/attention/call.h"
#include "sensors/attention/replay.h"
#include "sensors/scores/drills.h"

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
    first_query =
        bounded_integer(json.value("first_query", Json(0)), 0, kMostPositions, "the first query");
    for (const Part part : {kQ, kK, kV, kDO}) views.parts[part] = bundle.tensor(kPartNames[part]);
    const Matrices& q = views[kQ];
    const Matrices& k = views[kK];
    const auto alike = [](const Matrices& a, const Matrices& b) {
      return a.present() && a.dtype == b.dtype && a.batch == b.batch && a.rows == b.rows &&
             a.cols == b.cols;
    };
    const bool inputs_fit = q.present() && k.present() && q.size() > 0 && k.size() > 0 &&
                            size_of(q.dtype) == 2 && k.dtype == q.dtype &&
                            (q.cols == 64 || q.cols == 128) && k.cols == q.cols && k.batch == 1;
    const bool rest_fits =
        whole_group() ? alike(views[kV], k) && alike(views[kDO], q) && first_query == 0
                      : q.batch == 1 && q.rows <= kBlockQueries && first_query % kBlockQueries == 0;
    if (!inputs_fit || !rest_fits || !std::isnormal(static_cast<float>(rule.scale)) ||
        rule.scale < 0)
      throw BadBundle("its tensors do not make a call of fused attention");
    if (static_cast<double>(q.batch * (first_query + q.rows)) * static_cast<double>(k.rows) >
        kMostScores)
      throw BadBundle("its head group is too large");
  }

  [[nodiscard]] bool whole_group() const { return views[kV].present() || views[kDO].present(); }

  AttentionRule rule;
  int64_t first_query = 0;
  GroupViews views;
};

Json show(const StoredBundle& bundle) {
  const DType dtype = SavedCall(bundle).views[kQ].dtype;
  return saved_elements(bundle.description.at("finding"), dtype);
}

/// One series of runs. Scaling Q up and K down leaves the scores as they were, and works other bits
/// of the units.
class Exercise {
 public:
  Exercise(Station& station, const Lane& lane, const SavedCall& saved, int exponent)
      : station_(station),
        lane_(lane),
        group_(LoneGroup::for_block(lane, saved.views[kQ], saved.views[kK], saved.first_query,
                                    saved.rule)),
        probe_(lane, group_.problem(), Probe::Copy::kWait),
        whole_group_(saved.whole_group()),
        as_saved_(exponent == 0) {
    upload(kQ, saved.views[kQ], saved.first_query, exponent);
    upload(kK, saved.views[kK], 0, -exponent);
    if (!whole_group_) return;
    for (const Part part : {kV, kDO}) upload(part, saved.views[part], 0, 0);
  }

  /// A run is wrong if its passes disagree, its bits are not the first run's, or an identity fails.
  void run(Drills& drills, const Pace& pace, Score& score) {
    std::optional<uint64_t> usual;
    for (int64_t runs = 0; pace(runs); ++runs) {
      const int core = station_.begin_run();
      compute(drills);
      const Assessment found = probe_.assessment();
      const uint64_t bits = digest();
      if (!usual && found.mismatches == 0) usual = bits;
      const double worst = whole_group_ && as_saved_ ? found.identities.worst() : 0;
      if (!is_finite(worst)) score.doubt = "the sums of the identities are not finite";
      const bool wrong =
          found.mismatches > 0 || bits != usual || (is_finite(worst) && worst > kWrongScore);
      ++score.runs;
      if (wrong) ++score.wrong_runs;
      if (wrong && core >= 0) ++score.cores[core];
    }
  }

 private:
  /// Repeats the source in each block up to `last_row`, so that those before it do real work too.
  void upload(Part part, const Matrices& source, int64_t last_row, int exponent) {
    const double largest = format_of(source.dtype).max;
    const HostMatrices scaled(source);
    for_each_position(source, [&](Position at) {
      store_value(scaled.view().address(at), source.dtype,
                  std::clamp(std::ldexp(source.value(at), exponent), -largest, largest));
    });
    for (int64_t row = 0; row <= last_row; row += kBlockQueries) {
      station_.upload(group_.view(part).part({0, row, 0}, source.batch, source.rows, source.cols),
                      scaled.view());
    }
  }

  void compute(Drills& drills) {
    const Problem& problem = group_.problem();
    const int64_t step = station_.runs() - 1;
    const auto in_forward = drills.at_scores(lane_, problem, Pass::kForward, step);
    const auto in_backward = drills.at_scores(lane_, problem, Pass::kBackward, step);
    probe_.run(lane_, in_forward.value_or(Strike{}), in_backward.value_or(Strike{}));
    if (const auto in_output = drills.at_results(lane_, problem, Pass::kForward, step)) {
      probe_.run(lane_, *in_output, {});
    } else if (const auto in_gradient = drills.at_results(lane_, problem, Pass::kBackward, step)) {
      probe_.run(lane_, {}, *in_gradient);
    }
  }

  /// Of all that the kernels repeat bit for bit.
  uint64_t digest() {
    uint64_t all = probe_.last_forward();
    for (int part = kO; whole_group_ && part < kParts; ++part) {
      if (part == kDQ && !lane_.kernels.arithmetic().ordered) continue;
      const Matrices result = group_.view(part);
      const HostMatrices copy(Matrices::dense(nullptr, result.dtype, 1, 1, result.size()));
      lane_.backend.download(copy.view().data, result.data, result.dense_bytes(), lane_.stream);
      all = hash_of(all, digest_of(copy.view()));
    }
    return all;
  }

  Station& station_;
  const Lane& lane_;
  LoneGroup group_;
  Probe probe_;
  bool whole_group_;
  bool as_saved_;
};

TestResult run(const StoredBundle& bundle, Station& station, const ReplayOptions& options) {
  const SavedCall saved(bundle);
  Host& host = *station.bench().host;
  const auto kernels = station.on_gpu() ? scores::make_cuda_kernels(station.backend(), host)
                                        : scores::make_cpu_kernels(station.backend());
  if (!kernels) return {Status::kSkipped, "this device has no fused attention kernels"};
  const Lane lane{station.backend(), *kernels, host, station.stream()};
  Drills drills(station.injector(), station.bench().inject);
  std::vector<Series> all;
  for (const int exponent : exponents_for(saved.views[kQ].dtype)) {
    all.push_back({{{"shape", saved.whole_group() ? "group" : "block"}, {"exponent", exponent}},
                   exponent == 0,
                   [&, exponent](const Pace& pace, Score& score) {
                     Exercise(station, lane, saved, exponent).run(drills, pace, score);
                   }});
  }
  return run_series(station, "replay", all, options.seconds, options.runs);
}

}  // namespace
}  // namespace scores

const Replayer kScoresReplayer{scores::show, scores::run};

}  // namespace aegis
