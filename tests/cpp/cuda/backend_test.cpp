#include <algorithm>

#include "backend/cuda/context.h"
#include "graphs/kernels.h"
#include "rig.h"
#include "sensors/attention/kernels.h"
#include "sensors/product/kernels.h"
#include "sensors/recompute/kernels.h"

namespace aegis::emulator {
namespace {

using enum DType;
using enum Layout;
using CudaBackend = Rig;

TEST_F(CudaBackend, SpellsItsIdentityAsNvidiaSmiDoes) {
  EXPECT_EQ(backend_->identity().uuid, "GPU-00112233-4455-6677-8899-aabbccddeeff");
  EXPECT_EQ(backend_->identity().pci_bus_id, "00000ABC:1B:00.0");
  EXPECT_EQ(backend_->identity().compute_capability, 90);
}

TEST_F(CudaBackend, RefusesWhatItCannotUseAndLeavesNothingBehind) {
  const size_t allocations = machine.allocations.size();
  EXPECT_THROW(make_cuda_backend(kDevices, 1024), std::runtime_error);
  machine.out_of_memory = true;
  EXPECT_THROW(make_cuda_backend(kDevice, 1024), std::runtime_error);
  machine.out_of_memory = false;
  machine.compute_capability = 75;
  EXPECT_THROW(make_cuda_backend(kDevice, 1024), std::runtime_error);
  EXPECT_EQ(machine.allocations.size(), allocations);
}

TEST_F(CudaBackend, SaysWhatToDoAboutADriverThatIsOlderThanItsRuntime) {
  try {
    gpu::check(cudaErrorInsufficientDriver, "starting the runtime");
    FAIL();
  } catch (const std::runtime_error& error) {
    EXPECT_TRUE(std::string(error.what()).ends_with("build aegis-sdc with nvcc 12"))
        << error.what();
  }
}

TEST_F(CudaBackend, FreesItsMemoryUnlessAGraphMayUseIt) {
  kernels_.reset();
  backend_.reset();
  EXPECT_TRUE(machine.allocations.empty());
  start();
  EXPECT_FALSE(backend_->capturing(nullptr));
  machine.capturing = true;
  EXPECT_TRUE(backend_->capturing(nullptr));
  void* arena = backend_->outbox().arena;
  start();
  EXPECT_TRUE(machine.allocations.contains(arena));
}

TEST_F(CudaBackend, LoadsEverySensorsKernelsWhenItStarts) {
  machine.loaded_kernels.clear();
  const auto backend = make_cuda_backend(kDevice, 1024);
  const std::set<const void*> at_start = machine.loaded_kernels;
  make_cuda_matmul_kernels(*backend, host_, own_);
  attention::make_cuda_kernels(*backend, host_);
  make_cuda_product_kernels(kDevice);
  make_cuda_fingerprint_kernel(kDevice);
  make_cuda_graph_kernels(kDevice);
  EXPECT_EQ(machine.loaded_kernels, at_start);
}

TEST_F(CudaBackend, RecyclesSharedMemoryInBlocksThatDoNotOverlap) {
  std::pmr::memory_resource& memory = backend_->shared_memory();
  std::vector<std::pair<uint8_t*, size_t>> blocks;
  for (size_t i = 0; i < 40; ++i) {
    const size_t bytes = i % 3 == 0 ? size_t{1} << 20 : 1 + 1000 * i;
    blocks.emplace_back(static_cast<uint8_t*>(memory.allocate(bytes)), bytes);
    std::fill_n(blocks.back().first, bytes, i);
  }
  const size_t allocations = machine.allocations.size();
  for (size_t i = 0; i < blocks.size(); ++i) {
    const auto [data, bytes] = blocks[i];
    EXPECT_EQ(std::count(data, data + bytes, i), bytes);
    memory.deallocate(data, bytes);
    EXPECT_EQ(memory.allocate(bytes), data);
  }
  EXPECT_EQ(machine.allocations.size(), allocations);
  EXPECT_THROW(std::ignore = memory.allocate((size_t{1} << 20) + 1), std::bad_alloc);
}

TEST_F(CudaBackend, FillsExactlyTheBytesAskedFor) {
  for (const int offset : {0, 1, 15}) {
    for (const int count : {0, 3, 16, 5000}) {
      std::vector<uint8_t> bytes(5100);
      std::vector<uint8_t> wanted = bytes;
      std::fill_n(&wanted[offset], count, 0xA5);
      backend_->fill(&bytes[offset], 0xA5, count, nullptr);
      EXPECT_EQ(bytes, wanted);
    }
  }
}

TEST_F(CudaBackend, CopiesAndComparesBetweenAnyLayouts) {
  for (const DType dtype : {kBFloat16, kFloat32, kFloat64}) {
    for (const Layout to_layout : {kRows, kCols, kStrided}) {
      for (const Layout from_layout : {kRows, kCols, kOddRows, kOneRow}) {
        const Matrices to = matrices(dtype, 2, 19, 37, to_layout);
        const Matrices from = matrices(dtype, 2, 19, 37, from_layout);
        backend_->copy(to, from, nullptr);
        EXPECT_TRUE(same_bits(to, from));
        uint32_t differ = 0;
        backend_->compare(to, from, &differ, nullptr);
        EXPECT_EQ(differ, 0);
        const Position last{1, 18, 36};
        store_bits(to.address(last), dtype,
                   to.bits(last) ^ uint64_t{1} << (8 * size_of(dtype) - 1));
        backend_->compare(to, from, &differ, nullptr);
        EXPECT_EQ(differ, 1);
      }
    }
  }
  EXPECT_TRUE(gaps_intact());
}

TEST_F(CudaBackend, SignalsAndDownloads) {
  const std::shared_ptr<void> word = allocate_cuda(kDevice, sizeof(uint32_t), nullptr);
  backend_->signal(static_cast<uint32_t*>(word.get()), nullptr);
  backend_->synchronize();
  uint32_t done = 0;
  backend_->download(&done, word.get(), sizeof done, nullptr);
  EXPECT_EQ(done, 1);
}

TEST_F(CudaBackend, SynthesizesInAnyLayout) {
  for (const Layout layout : {kRows, kCols, kOneRow, kOneBatch}) {
    for (const Role role : {Role::kLeft, Role::kRight, Role::kAddend}) {
      const Matrices got = matrices(kFloat16, 2, 19, 37, layout);
      const Matrices wanted = matrices(kFloat16, 2, 19, 37, layout);
      for_each_position(wanted, [&](Position at) {
        store_value(wanted.address(at), kFloat16, synthetic_value(wanted, role, at));
      });
      kernels_->synthesize(got, role, nullptr);
      EXPECT_TRUE(same_bits(got, wanted));
    }
  }
  EXPECT_TRUE(gaps_intact());
}

TEST_F(CudaBackend, OffersTheFusedRouteOnlyWhereItCanRunAndPays) {
  alignas(16) static std::byte base[32];
  const auto linear = [](int64_t m, int64_t n, int64_t k) {
    return Operands{Matrices::dense(base, kBFloat16, 1, m, k),
                    Matrices::dense(base, kBFloat16, 1, n, k).transposed(),
                    {},
                    Matrices::dense(base, kBFloat16, 1, m, n),
                    {}};
  };
  machine.clusters = 66;
  start();
  for (const int64_t n : {1024, 4096, 6144, 14336, 128256}) {
    EXPECT_TRUE(kernels_->offers(Route::kFused, linear(8192, n, 4096))) << n;
  }
  EXPECT_FALSE(kernels_->offers(Route::kFused, linear(512, 512, 65536)));
  EXPECT_FALSE(kernels_->offers(Route::kFused, linear(8192, 4096, 64)));
  EXPECT_FALSE(kernels_->offers(Route::kFused, linear(8192, 50257, 4096)));
  Operands shifted = linear(8192, 4096, 4096);
  shifted.a.data = base + 2;
  EXPECT_FALSE(kernels_->offers(Route::kFused, shifted));
  EXPECT_TRUE(kernels_->offers(Route::kWide, shifted));

  machine.compute_capability = 100;
  start();
  EXPECT_FALSE(kernels_->offers(Route::kFused, linear(8192, 4096, 4096)));
  EXPECT_THROW(run(job_for({.route = Route::kFused})), std::invalid_argument);
}

}  // namespace
}  // namespace aegis::emulator
