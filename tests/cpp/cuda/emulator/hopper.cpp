// Written from the layouts in the PTX manual and in CuTe, and with none of the kernel's own.
#include "backend/cuda/hopper.cuh"

#include <deque>
#include <vector>

#include "backend/cuda/scores/instructions.cuh"
#include "core/numeric.h"

namespace aegis::gpu::hopper {
namespace {

struct Pending {
  std::vector<std::function<void()>> stores;
  std::vector<Product> uncommitted;
  std::deque<std::vector<Product>> groups;
};

Pending& pending() {
  static Pending threads[2][512];
  return threads[rank_in_cluster()][threadIdx.x];
}

/// The 128-byte swizzle acts on the address: bits 7 to 9 flip bits 4 to 6.
uint16_t& shared_element(int rank, uint32_t address) {
  return *reinterpret_cast<uint16_t*>(emulator::shared_memory(rank) +
                                      (address ^ (address >> 3 & 0x70)));
}

Barrier& barrier_at(int rank, const Barrier& local) {
  return *reinterpret_cast<Barrier*>(emulator::shared_memory(rank) + shared_address(&local));
}

/// Calls `visit(in_shared, in_global)`, the latter null beyond the edges. Returns the box's bytes.
template <typename Visit>
int for_each_in_box(const CUtensorMap& opaque, int rank, uint32_t address, int x, int y, int z,
                    Visit visit) {
  emulator::TensorMap map;
  std::memcpy(&map, &opaque, sizeof map);
  for (int row = 0; row < map.box_rows; ++row) {
    for (int col = 0; col < map.box_cols; ++col) {
      const bool inside =
          x + col < map.extents[0] && y + row < map.extents[1] && z < map.extents[2];
      const int64_t offset = z * map.strides[1] + (y + row) * map.strides[0] + 2 * (x + col);
      visit(shared_element(rank, address + 2 * (row * map.box_cols + col)),
            inside ? reinterpret_cast<uint16_t*>(map.data + offset) : nullptr);
    }
  }
  return 2 * map.box_rows * map.box_cols;
}

void load_into(int rank, const CUtensorMap& map, void* to, Barrier& barrier, int x, int y, int z) {
  const int bytes = for_each_in_box(
      map, rank, shared_address(to), x, y, z,
      [](uint16_t& shared, const uint16_t* global) { shared = global != nullptr ? *global : 0; });
  barrier_at(rank, barrier).update(0, -bytes);
}

/// The 16 numbers along K of one row of A or one column of B.
void read_operand(uint64_t descriptor, bool mn_major, DType dtype, int mn, float (&values)[16]) {
  const auto field = [&](int bit) {
    return static_cast<uint32_t>(descriptor >> bit & 0x3FFF) << 4;
  };
  const int rank = rank_in_cluster();
  for (int k = 0; k < 16; ++k) {
    const uint32_t offset =
        mn_major ? mn / 64 * field(16) + mn % 64 * 2 + k / 8 * field(32) + k % 8 * 128
                 : mn / 8 * field(32) + mn % 8 * 128 + k * 2;
    const uint16_t bits = shared_element(rank, field(0) + offset);
    values[k] = dtype == DType::kBFloat16 ? bf16_to_float(bits) : fp16_to_float(bits);
  }
}

/// The 16 numbers along K of one of the warp's rows of A, from the registers of its lanes.
void read_registers(const uint64_t* lanes, DType dtype, int row, float (&values)[16]) {
  for (int k = 0; k < 16; ++k) {
    const RegisterPlace place = place_in_registers(row, k);
    // NOLINTNEXTLINE(performance-no-int-to-ptr): lanes exchange addresses as words.
    const uint32_t word = reinterpret_cast<const uint32_t*>(lanes[place.lane])[place.word];
    const auto bits = static_cast<uint16_t>(word >> 16 * place.half);
    values[k] = dtype == DType::kBFloat16 ? bf16_to_float(bits) : fp16_to_float(bits);
  }
}

/// The map of rank 3 that is the `w`th part of one of rank 4.
CUtensorMap part_of(CUtensorMap opaque, int w) {
  emulator::TensorMap map;
  std::memcpy(&map, &opaque, sizeof map);
  map.data += w * map.strides[2];
  if (w < 0 || w >= map.extents[3]) map.extents[2] = 0;
  std::memcpy(&opaque, &map, sizeof map);
  return opaque;
}

void require_aligned(const void* global, const void* shared, int bytes) {
  if ((reinterpret_cast<uintptr_t>(global) | shared_address(shared) | bytes) % 16 != 0)
    std::abort();
}

/// A step is exact, and then rounded to nearest. The tensor cores' own cuts are not modelled.
void finish(const Product& product) {
  const int thread = static_cast<int>(threadIdx.x % 128);
  float a[2][16];
  float b[16];
  const auto registers = reinterpret_cast<uint64_t>(product.a_registers);
  const uint64_t* lanes = registers != 0 ? emulator::exchange_in_warp(registers) : nullptr;
  for (int half = 0; half < 2; ++half) {
    const int row = 16 * (thread / 32) + thread % 32 / 4 + 8 * half;
    if (lanes != nullptr) {
      read_registers(lanes, product.dtype, row % 16, a[half]);
    } else {
      read_operand(product.a, product.a_mn_major, product.dtype, row, a[half]);
    }
  }
  for (int i = 0; i < product.accumulators / 2; ++i) {
    const int col = 8 * (i / 2) + 2 * (thread % 4) + i % 2;
    read_operand(product.b, product.b_mn_major, product.dtype, col, b);
    for (int half = 0; half < 2; ++half) {
      float& d = product.d[4 * (i / 2) + 2 * half + i % 2];
      double sum = product.add ? d : 0;
      for (int k = 0; k < 16; ++k) sum += double{a[half][k]} * b[k];
      d = static_cast<float>(sum);
    }
  }
}

template <typename Visit>
void for_each_fragment(const void* row, Visit visit) {
  const uint64_t* rows = emulator::exchange_in_warp(reinterpret_cast<uint64_t>(row));
  const unsigned lane = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i)
    // NOLINTNEXTLINE(performance-no-int-to-ptr): lanes exchange addresses as words.
    visit(i, reinterpret_cast<uint32_t*>(rows[8 * i + lane / 4])[lane % 4]);
}

}  // namespace

void Barrier::init(int count) {
  *this = {0, static_cast<uint8_t>(count), static_cast<uint8_t>(count), 0};
}

void Barrier::update(int arrived, int expected) {
  bytes += expected;
  pending -= arrived;
  if (pending != 0 || bytes != 0) return;
  pending = arrivals;
  parity ^= 1;
}

void Barrier::arrive_at(int rank) { barrier_at(rank, *this).arrive(); }

void Barrier::wait(uint32_t ended) {
  emulator::wait_until([&] { return parity != ended; });
}

void load_box(const CUtensorMap& map, void* to, Barrier& barrier, int x, int y, int z) {
  load_into(rank_in_cluster(), map, to, barrier, x, y, z);
}

void load_box_for_pair(const CUtensorMap& map, void* to, Barrier& barrier, int x, int y, int z) {
  for (int rank = 0; rank < 2; ++rank) load_into(rank, map, to, barrier, x, y, z);
}

void store_box(const CUtensorMap& map, const void* from, int x, int y, int z) {
  pending().stores.emplace_back([=] {
    for_each_in_box(map, rank_in_cluster(), shared_address(from), x, y, z,
                    [](uint16_t shared, uint16_t* global) {
                      if (global != nullptr) *global = shared;
                    });
  });
}

void load_box(const CUtensorMap& map, void* to, Barrier& barrier, int x, int y, int z, int w) {
  load_box(part_of(map, w), to, barrier, x, y, z);
}

void store_box(const CUtensorMap& map, const void* from, int x, int y, int z, int w) {
  store_box(part_of(map, w), from, x, y, z);
}

void load_bytes(void* to, const void* from, int bytes, Barrier& barrier) {
  require_aligned(from, to, bytes);
  std::memcpy(to, from, bytes);
  barrier.update(0, -bytes);
}

void add_floats(float* to, const void* from, int bytes) {
  require_aligned(to, from, bytes);
  pending().stores.emplace_back([=] {
    for (int i = 0; i < bytes / 4; ++i) to[i] += static_cast<const float*>(from)[i];
  });
}

void wait_for_stores() {
  for (const auto& store : std::exchange(pending().stores, {})) store();
}

void store_fragments(void* row, const uint32_t (&words)[4]) {
  for_each_fragment(row, [&](int i, uint32_t& word) { word = words[i]; });
}

void load_fragments(const void* row, uint32_t (&words)[4]) {
  for_each_fragment(row, [&](int i, uint32_t word) { words[i] = word; });
}

void start_product(const Product& product) { pending().uncommitted.push_back(product); }

void commit_mmas() { pending().groups.push_back(std::exchange(pending().uncommitted, {})); }

void finish_products(size_t pending_groups) {
  for (auto& groups = pending().groups; groups.size() > pending_groups; groups.pop_front()) {
    for (const Product& product : groups.front()) finish(product);
  }
  __syncwarp();
}

}  // namespace aegis::gpu::hopper
