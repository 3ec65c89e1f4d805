#include "sensors/matmul/saved_case.h"

#include "core/text.h"
#include "sensors/matmul/call.h"
#include "sensors/matmul/exercise.h"

namespace aegis {
namespace {

/// Beyond any device's memory, and small enough that no product of checked numbers overflows.
constexpr int64_t kMostElements = int64_t{1} << 38;
constexpr int64_t kMostExtent = int64_t{1} << 31;

TensorView read_view(const Json& call, const char* name, int index, DType dtype, Device device) {
  const Json& json = call.at(name);
  const Json& shape = json.at("shape");
  if (!shape.is_array() || shape.size() > 3 || json.at("strides").size() != shape.size())
    throw BadBundle(concat("the shape of ", name, " is not that of a matrix"));
  const int64_t alignment = bounded_integer(json.at("address_mod_256"), 0, 255, "an alignment");
  TensorView view{placeholder(index, alignment / size_of(dtype) * size_of(dtype)), dtype, device,
                  static_cast<int>(shape.size())};
  int64_t elements = 1;
  for (int dim = 0; dim < view.rank; ++dim) {
    const int64_t extent = bounded_integer(
        shape[dim], 1, least(kMostExtent, kMostElements / elements), concat("the size of ", name));
    view.shape[dim] = extent;
    view.strides[dim] = bounded_integer(json.at("strides").at(dim), 0, kMostElements / extent,
                                        concat("a stride of ", name));
    elements *= extent;
  }
  if (!is_writable(distinct(as_matrices(view)))) view.set_row_major();
  return view;
}

Matmul read_call(const Json& json, DType dtype, Device device) {
  Matmul call;
  call.a = read_view(json, "a", 0, dtype, device);
  call.b = read_view(json, "b", 1, dtype, device);
  call.out = read_view(json, "out", 2, dtype, device);
  if (!json.at("addend").is_null()) {
    call.addend =
        json.at("in_place").get<bool>() ? call.out : read_view(json, "addend", 3, dtype, device);
  }
  call.alpha = json.at("alpha").get<double>();
  call.beta = json.at("beta").get<double>();
  if (!is_well_formed(call)) throw BadBundle("the shapes in case.json do not make a matmul");
  if (const char* reason = obstacle(call)) throw BadBundle(concat("its call cannot run: ", reason));
  return call;
}

void require_like(const StoredBundle& bundle, const char* name, const Matrices& like, DType dtype,
                  bool needed) {
  const Matrices tensor = bundle.tensor(name);
  if (!tensor.present()) {
    if (needed) throw BadBundle(concat("tensor ", name, " is missing"));
  } else if (tensor.dtype != dtype || tensor.batch != 1 || tensor.rows != like.rows ||
             tensor.cols != like.cols) {
    throw BadBundle(concat("tensor ", name, " does not fit the call in case.json"));
  }
}

}  // namespace

SavedCase::SavedCase(const StoredBundle& bundle, Device device) {
  const Json& description = bundle.description;
  const Json& finding = description.at("finding");
  if (!bundle.tensor("a").present()) throw BadBundle("tensor a is missing");
  const DType dtype = bundle.tensor("a").dtype;
  ticket.call = read_call(description.at("call"), dtype, device);
  for (const Route route : {Route::kFused, Route::kWide}) {
    if (finding.at("route") == to_string(route)) ticket.route = route;
  }
  ticket.arithmetic.fraction_bits = static_cast<uint8_t>(
      bounded_integer(description.at("fp32_fraction_bits"), 7, 23, "fp32_fraction_bits"));
  ticket.arithmetic.narrow_partial_sums = description.at("narrow_partial_sums").get<bool>();

  // The bundle of a product describes its block alone, with scales applied, as a plain matmul.
  const bool block_alone = description.contains("bound_fraction_bits");
  if (block_alone) {
    bound_fraction_bits = static_cast<uint8_t>(
        bounded_integer(description.at("bound_fraction_bits"), 0, 23, "bound_fraction_bits"));
  }
  const Operands whole = operands_of(ticket.call);
  const auto place = [&](const char* name, int64_t extent) {
    return bounded_integer(finding.at("block").at(name), 0,
                           (block_alone ? kMostExtent : extent) - 1, "the block's place");
  };
  origin = {place("batch", whole.out.batch), place("row", whole.out.rows),
            place("col", whole.out.cols)};
  const Operands like = block_of(whole, block_alone ? Position{} : origin);
  const auto type_of = [&](const char* name) {
    return block_alone ? bundle.tensor(name).dtype : dtype;
  };
  require_like(bundle, "a", like.a, dtype, true);
  require_like(bundle, "b", like.b, dtype, true);
  require_like(bundle, "addend", like.out, type_of("addend"), has_addend(ticket.call));
  require_like(bundle, "out", like.out, type_of("out"), true);
  require_like(bundle, "replay_out", like.out, type_of("out"), false);
  for (const char* name : {"accumulator", "replay_accumulator"})
    require_like(bundle, name, like.out, DType::kFloat32, false);
  block = {bundle.tensor("a"), bundle.tensor("b"),
           has_addend(ticket.call) ? bundle.tensor("addend") : Matrices{}, bundle.tensor("out"),
           bundle.tensor("accumulator")};
}

}  // namespace aegis
