// The check of products, for the hooks on FP8, grouped and other libraries' matmuls.
#include "aegis/product.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "bindings.h"
#include "callbacks.h"
#include "tensors.h"

namespace nb = nanobind;

namespace aegis::python {
namespace {

constexpr DLDataType kInt32{kDLInt, 32, 1};
constexpr DLDataType kFloat32{kDLFloat, 32, 1};

/// The members of `Call` in `aegis_sdc.pytorch.sensors.products.calls`.
enum Member : uint8_t {
  kLeft,
  kRight,
  kOut,
  kAddend,
  kAlpha,
  kBeta,
  kSplit,
  kEnds,
  kFastAccumulation,
  kAlwaysTf32,
  kOnlyEmptyGroups
};

bool read_optional_view(nb::handle tensor, TensorView& view) {
  if (tensor.is_none()) return true;
  const auto found = view_of(tensor);
  if (found) view = *found;
  return found.has_value();
}

/// The view of a tensor whose type the library has no name for.
std::optional<TensorView> untyped_view(DLTensor source) {
  source.dtype = kFloat32;
  return view_of(source);
}

/// `given` holds the values, the scales and the scaling.
bool read_operand(nb::handle given, ProductOperand& operand) {
  const auto values = describe(given[0]);
  if (!values) return false;
  operand.fp8 = values->dtype.code == kDLFloat8_e4m3fn ? Fp8::kE4M3
                : values->dtype.code == kDLFloat8_e5m2 ? Fp8::kE5M2
                                                       : Fp8::kNone;
  const auto view = operand.fp8 == Fp8::kNone ? view_of(*values) : untyped_view(*values);
  if (view) operand.values = *view;
  operand.scaling = nb::cast<Scaling>(given[2]);
  return view && read_optional_view(given[1], operand.scales);
}

bool read_groups(nb::handle tensor, Product& call) {
  if (tensor.is_none()) {
    call.groups = call.out.rank == 3 ? call.out.shape[0] : 1;
    return true;
  }
  const auto ends = describe(tensor);
  if (!ends || ends->dtype.code != kInt32.code || ends->dtype.bits != kInt32.bits) return false;
  const auto view = untyped_view(*ends);
  if (!view || view->rank != 1 || view->device != call.out.device) return false;
  call.ends = static_cast<const int32_t*>(view->data);
  call.groups = view->shape[0];
  return call.groups == 1 || view->strides[0] == 1;
}

std::optional<Product> read_call(const nb::tuple& given) {
  const auto member = [&](size_t index) -> nb::object { return given[index]; };
  Product call;
  call.alpha = nb::cast<double>(member(kAlpha));
  call.beta = nb::cast<double>(member(kBeta));
  call.split = nb::cast<Split>(member(kSplit));
  call.fast_accumulation = nb::cast<bool>(member(kFastAccumulation));
  call.always_tf32 = nb::cast<bool>(member(kAlwaysTf32));
  call.only_empty_groups = nb::cast<bool>(member(kOnlyEmptyGroups));
  const bool readable =
      read_operand(member(kLeft), call.a) && read_operand(member(kRight), call.b) &&
      read_optional_view(member(kOut), call.out) &&
      read_optional_view(member(kAddend), call.addend) && read_groups(member(kEnds), call);
  return readable ? std::optional(call) : std::nullopt;
}

/// The reverse, as far as a replay needs it. Every tensor but the ends has three dimensions.
nb::tuple members_of(const Product& call) {
  const auto tensor = [](const TensorView& view, std::optional<DLDataType> type = {}) {
    return view.data != nullptr ? tensor_on(view, type) : nb::none();
  };
  const auto operand = [&](const ProductOperand& of) {
    const uint8_t code = of.fp8 == Fp8::kE4M3 ? kDLFloat8_e4m3fn : kDLFloat8_e5m2;
    return nb::make_tuple(
        of.fp8 == Fp8::kNone ? tensor(of.values) : tensor(of.values, DLDataType{code, 8, 1}),
        tensor(of.scales), of.scaling);
  };
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): kernels only read them.
  auto* ends = const_cast<int32_t*>(call.ends);
  return nb::make_tuple(
      operand(call.a), operand(call.b), tensor(call.out), tensor(call.addend), call.alpha,
      call.beta, call.split,
      tensor(TensorView::dense(ends, DType::kFloat32, {call.groups}, call.out.device), kInt32),
      call.fast_accumulation);
}

/// Flags refer to it from any thread, so it is never freed.
const ProductOperator* new_operator(std::string name, nb::handle replay) {
  replay.inc_ref();
  return new ProductOperator{std::move(name), [replay](const Product& call) {
                               call_python([&] { replay(members_of(call)); });
                             }};
}

Device product_device(int gpu) {
  return gpu < 0 ? Device{} : Device{DeviceKind::kCuda, static_cast<int16_t>(gpu)};
}

std::optional<ProductCheck> begin(ProductSensor& sensor, LayerId layer, uint8_t pass, int gpu,
                                  bool over_tokens, int64_t width, double flops) {
  ProductCheck check;
  call_library([&] {
    check = sensor.begin(
        {{layer, static_cast<Pass>(pass)}, product_device(gpu), over_tokens, width, flops});
  });
  return check ? std::optional(std::move(check)) : std::nullopt;
}

void bind_product(nb::module_& parent) {
  nb::module_ module = parent.def_submodule("product");
  nb::enum_<Scaling>(module, "Scaling")
      .value("NONE", Scaling::kNone)
      .value("TENSOR", Scaling::kTensor)
      .value("LINE", Scaling::kLine)
      .value("BLOCK_1X128", Scaling::k1x128)
      .value("BLOCK_128X128", Scaling::k128x128);
  nb::enum_<Split>(module, "Split")
      .value("NONE", Split::kNone)
      .value("ROWS", Split::kRows)
      .value("COLUMNS", Split::kCols)
      .value("DEPTH", Split::kDepth);
  const nb::class_<ProductOperator> operators(module, "Operator");
  module.def("new_operator", new_operator, nb::rv_policy::reference);
  nb::class_<ProductCheck>(module, "Check")
      .def("keep",
           [](ProductCheck& check, nb::handle out) {
             if (const auto view = view_of(out)) call_library([&] { check.keep(*view); });
           })
      .def("note_race", &ProductCheck::note_race)
      .def("skip", &ProductCheck::skip)
      .def("finish", [](ProductCheck& check, const ProductOperator& op, const nb::tuple& given) {
        const auto call = read_call(given);
        if (!call) return check.skip("unsupported type or form");
        call_library([&] { check.finish(op, *call); });
      });
  nb::class_<ProductSensor>(module, "Sensor")
      .def(nb::init<Guard&>())
      .def("rests", [](ProductSensor& sensor, int gpu,
                       double flops) { return sensor.rests(product_device(gpu), flops); })
      .def("begin", begin);
  module.def("inside", &Inside::now);
  module.def("run_inside", [](nb::handle kernel, const nb::tuple& args, const nb::dict& kwargs) {
    const Inside inside;
    return kernel(*args, **kwargs);
  });
}

const Binding kBinding(bind_product);

}  // namespace
}  // namespace aegis::python
