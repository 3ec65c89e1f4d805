#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "emulator/machine.h"
#include "sensors/recompute/printer.h"

namespace aegis::emulator {
namespace {

class CudaFingerprint : public testing::Test {
 protected:
  CudaFingerprint() {
    machine = {};
    backend_ = make_cuda_backend(kDevice, kArenaPage);
  }
  ~CudaFingerprint() override {
    backend_.reset();
    EXPECT_TRUE(machine.context_stack.empty());
    for (void* kept : machine.allocations) std::free(kept);
  }

  std::unique_ptr<Backend> backend_;
};

struct ViewShape {
  int element_bytes;
  int offset;
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
};

TEST_F(CudaFingerprint, EqualsTheCpusForEveryLayoutInOneLaunch) {
  std::vector<uint4> memory(1 << 13);
  auto* bytes = reinterpret_cast<uint8_t*>(memory.data());
  for (size_t i = 0; i < memory.size() * sizeof(uint4); ++i) bytes[i] = hash_of(i);
  Printer printer(*backend_);
  const ViewShape shapes[] = {{2, 0, {33001}, {1}},      {2, 2, {1001}, {1}},
                              {4, 0, {70, 64}, {80, 1}}, {2, 0, {5, 3, 40}, {40, 200, 1}},
                              {2, 0, {31, 33}, {1, 31}}, {1, 0, {9, 13}, {0, 1}},
                              {16, 0, {7, 9}, {1, 7}},   {8, 0, {}, {}},
                              {4, 0, {0, 4}, {4, 1}}};
  for (const ViewShape& shape : shapes) {
    RawTensor tensor;
    tensor.data = bytes + shape.offset;
    tensor.element_bytes = shape.element_bytes;
    tensor.rank = static_cast<int>(shape.sizes.size());
    std::ranges::copy(shape.sizes, tensor.shape);
    std::ranges::copy(shape.strides, tensor.strides);
    const auto launches = machine.launches;
    const Print print = printer.take(tensor, nullptr);
    EXPECT_EQ(machine.launches, launches + 1);
    ASSERT_TRUE(is_ready(print));
    EXPECT_EQ(print->value, fingerprint(tensor)) << "shape " << &shape - shapes;
  }
}

TEST_F(CudaFingerprint, LeavesItsSlotReadyForTheNextLaunch) {
  std::vector<float> values(9000, 1.5F);
  const Words words = words_of(TensorView::dense(values.data(), DType::kFloat32, {9000}));
  const auto kernel = make_cuda_fingerprint_kernel(backend_->device().index);
  for (int launch = 0; launch < 3; ++launch) {
    PrintCell cell;
    values[launch] = 0;
    kernel->launch(words, 5, &cell, nullptr);
    EXPECT_EQ(cell.done, 1U);
    EXPECT_EQ(cell.value, cpu_fingerprint(words));
  }
}

}  // namespace
}  // namespace aegis::emulator
