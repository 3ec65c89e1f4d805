#include "sensors/scores/drills.h"

#include "core/text.h"
#include "preflight/host_matrices.h"
#include "sensors/attention/call.h"
#include "sensors/scores/call.h"
#include "sensors/scores/reference.h"

namespace aegis::scores {
namespace {

using namespace attention;  // NOLINT(google-build-using-namespace)

/// The first group that is not empty, from a random one on.
Group draw_group(const Lane& lane, Problem problem, uint64_t draw) {
  std::vector<int32_t> copies[2];
  int index = 0;
  for (const int32_t** starts : {&problem.packing.query_starts, &problem.packing.key_starts}) {
    if (*starts == nullptr) break;
    std::vector<int32_t>& copy = copies[index++];
    copy.resize(problem.sequences() + 1);
    lane.backend.download(copy.data(), *starts, copy.size() * sizeof(int32_t), lane.stream);
    *starts = copy.data();
  }
  const auto first = static_cast<int64_t>(draw % problem.groups());
  for (int64_t offset = 0; offset < problem.groups(); ++offset) {
    const Group group = problem.group((first + offset) % problem.groups());
    if (group.queries > 0) return group;
  }
  return {};
}

HostMatrices download(const Lane& lane, const Matrices& rows) {
  HostMatrices copy(rows);
  for (int64_t row = 0; row < rows.rows; ++row) {
    lane.backend.download(copy.view().address({0, row, 0}), rows.address({0, row, 0}),
                          rows.cols * size_of(rows.dtype), lane.stream);
  }
  return copy;
}

/// The first of a group's matrices, as `Strike::apply` numbers them.
int64_t first_matrix(const Problem& problem, const Group& group, Strike::Target target) {
  const bool by_key = target == Strike::Target::kDK || target == Strike::Target::kDV;
  return (group.sequence * problem.kv_heads + group.kv_head) *
         (by_key ? 1 : problem.heads / problem.kv_heads);
}

}  // namespace

Drills::Drills(Injector& injector, std::string_view drill)
    : injector_(injector), seed_(hash_text(drill)) {}

std::optional<Strike> Drills::at_scores(const Lane& lane, const Problem& problem, Pass pass,
                                        int64_t step) {
  if (!injector_.aims_at("scores")) return std::nullopt;
  const auto shot = injector_.due(pass == Pass::kForward ? "forward" : "backward", step);
  if (!shot) return std::nullopt;
  // The place follows from the kind alone, so that a stuck fault stays where it is.
  const uint64_t kind = hash_of(shape_of(problem), pass, seed_);
  const Group group = draw_group(lane, problem, kind);
  if (group.queries == 0) return std::nullopt;
  const auto draw = [&](int salt, int64_t count) {
    return static_cast<int64_t>(hash_of(kind, salt) % count);
  };
  const bool causal = problem.rule.right == 0;
  const Matrices q = problem.view(kQ, group);
  Position origin{draw(0, q.batch), draw(1, q.block_rows()) * kBlock, 0};
  origin.col =
      draw(2, ceil_div(causal ? least(group.keys, origin.row + 1) : group.keys, kBlock)) * kBlock;
  BlockReference clean(download(lane, q.row_band(origin)).view(),
                       download(lane, problem.view(kK, group).row_band({0, origin.col, 0})).view(),
                       origin.row - origin.col, causal, DeviceKind::kCpu);
  const auto fault =
      injector_.aim(*shot, {clean.view(), {}, DType::kFloat32, kind, Fault::Stage::kAccumulator},
                    *make_cpu_backend(kArenaPage), nullptr);
  if (!fault) return std::nullopt;
  origin.batch += first_matrix(problem, group, Strike::Target::kScores);
  return place(problem, pass, {kind, {Strike::Target::kScores, *fault}}, origin,
               Matrices::dense(nullptr, DType::kFloat32, q.batch, group.queries, group.keys));
}

std::optional<Strike> Drills::at_results(const Lane& lane, const Problem& problem, Pass pass,
                                         int64_t step) {
  using Aim = std::pair<Part, Strike::Target>;
  if (!injector_.aims_at("attention")) return std::nullopt;
  std::optional<Strike> strike;
  for (const auto& [part, target] :
       {Aim{kO, Strike::Target::kO}, Aim{kDQ, Strike::Target::kDQ}, Aim{kDK, Strike::Target::kDK},
        Aim{kDV, Strike::Target::kDV}}) {
    if ((part == kO) != (pass == Pass::kForward)) continue;
    const auto shot = injector_.due(kPartNames[part], step);
    if (!shot || strike) continue;
    const uint64_t kind = hash_of(shape_of(problem), pass, seed_, part);
    const Group group = draw_group(lane, problem, kind);
    const Matrices clean = problem.view(part, group);
    const auto fault =
        injector_.aim(*shot, {clean, {}, DType::kFloat32, kind, Fault::Stage::kAccumulator},
                      lane.backend, lane.stream);
    if (fault) {
      strike = place(problem, pass, {kind, {target, *fault}},
                     {first_matrix(problem, group, target), 0, 0}, fault->previous);
    }
  }
  return strike;
}

Strike Drills::place(const Problem& problem, Pass pass, Placed placed, Position origin,
                     const Matrices& whole) {
  Fault& fault = placed.strike.fault;
  fault.anchor = {origin.batch + fault.anchor.batch, origin.row + fault.anchor.row,
                  origin.col + fault.anchor.col};
  fault.previous = whole;
  const std::scoped_lock lock(mutex_);
  if (placed_.size() >= kMostPlaced) placed_.clear();
  placed_[hash_of(shape_of(problem), pass)] = placed;
  return placed.strike;
}

Strike Drills::stuck(const Problem& problem, Pass pass, const Group& group, int64_t head) const {
  const std::scoped_lock lock(mutex_);
  const auto found = placed_.find(hash_of(shape_of(problem), pass));
  if (found == placed_.end() || !injector_.stuck(found->second.kind)) return {};
  Strike strike = found->second.strike;
  strike.fault.anchor.batch -= first_matrix(problem, group, strike.target) + head;
  return strike;
}

}  // namespace aegis::scores
