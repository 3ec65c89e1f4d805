#include "rig.h"

#include <algorithm>

#include "sensors/matmul/drift.h"

namespace aegis::emulator {
namespace {

constexpr uint8_t kGap = 0xFF;

double output_at(const Job& job, Position at) {
  const Operands& operands = job.operands;
  const Matmul& call = job.ticket.call;
  const double product = accumulator_at(operands.a, operands.b, at);
  const double addend = operands.addend.present() ? operands.addend.value(at) : 0;
  if (operands.out.dtype == DType::kFloat64) return call.alpha * product + call.beta * addend;
  if (!operands.addend.present()) return static_cast<float>(call.alpha * product);
  return epilogue(static_cast<float>(product), static_cast<float>(call.alpha),
                  static_cast<float>(call.beta), static_cast<float>(addend));
}

}  // namespace

Rig::Rig()
    : own_([](const Matmul& call) {
        const Matrices out = as_matrices(call.out);
        EXPECT_EQ(call.out.rank, out.batch == 1 ? 2 : 3);
        for_each_position(out, [&](Position at) {
          store_value(out.address(at), out.dtype,
                      accumulator_at(as_matrices(call.a), as_matrices(call.b), at));
          // A GPU rounds every NaN to this one.
          if (size_of(out.dtype) == 2 && std::isnan(out.value(at)))
            store_bits(out.address(at), out.dtype, 0x7FFF);
        });
      }) {
  machine = {};
  start();
}

Rig::~Rig() {
  kernels_.reset();
  backend_.reset();
  EXPECT_TRUE(machine.context_stack.empty());
  EXPECT_EQ(machine.capture_mode, cudaStreamCaptureModeGlobal);
  EXPECT_EQ(machine.last_error, cudaSuccess);
  for (void* kept : machine.allocations) std::free(kept);
}

void Rig::start(size_t arena_bytes) {
  kernels_.reset();
  backend_ = make_cuda_backend(kDevice, arena_bytes);
  kernels_ = make_cuda_matmul_kernels(*backend_, host_, own_);
}

Matrices Rig::matrices(DType dtype, int64_t batch, int64_t rows, int64_t cols, Layout layout,
                       double scale) {
  if (layout == Layout::kCols) {
    const Matrices view = matrices(dtype, batch, cols, rows, Layout::kRows, scale).transposed();
    return buffers_.back().view = view;
  }
  const int64_t step = layout == Layout::kStrided ? 3 : 1;
  const int64_t odd = layout == Layout::kOddRows ? 1 : 0;
  const int64_t pitch = round_up(cols * step, 8) + 8 + odd;
  Buffer& buffer = buffers_.emplace_back();
  buffer.bytes.assign((batch * (rows + 1) * pitch + odd) * size_of(dtype), kGap);
  Matrices& view = buffer.view;
  view = {&buffer.bytes[odd * size_of(dtype)],
          dtype,
          batch,
          rows,
          cols,
          (rows + 1) * pitch,
          pitch,
          step};
  if (layout == Layout::kOneRow) view.row_stride = 0;
  if (layout == Layout::kOneRow || layout == Layout::kOneBatch) view.batch_stride = 0;
  for_each_position(view, [&](Position at) {
    const double unit = 2 * uniform(hash_of(buffers_.size(), at.batch, at.row, at.col)) - 1;
    store_value(view.address(at), dtype, unit * scale);
  });
  return view;
}

bool Rig::gaps_intact() const {
  return std::ranges::all_of(buffers_, [](const Buffer& buffer) {
    std::vector<uint8_t> bytes = buffer.bytes;
    for_each_position(buffer.view, [&](Position at) {
      const auto offset = static_cast<uint8_t*>(buffer.view.address(at)) - buffer.bytes.data();
      std::fill_n(&bytes[offset], size_of(buffer.view.dtype), kGap);
    });
    return std::ranges::count(bytes, kGap) == std::ssize(bytes);
  });
}

Job Rig::job_for(const Problem& p) {
  Job job;
  Operands& operands = job.operands;
  operands.a = matrices(p.dtype, p.batch, p.m, p.k, p.a, p.a_scale);
  operands.b = matrices(p.dtype, p.batch, p.k, p.n, p.b, p.b_scale);
  operands.out = matrices(p.dtype, p.batch, p.m, p.n, p.out);
  if (p.addend) operands.addend = matrices(p.dtype, p.batch, p.m, p.n, *p.addend);
  if (p.route == Route::kWide) {
    operands.accumulator = matrices(DType::kFloat32, p.batch, p.m, p.n, Layout::kRows);
  }
  job.fault.previous = operands.out;

  Ticket& ticket = job.ticket;
  ticket.route = p.route;
  ticket.call.alpha = p.alpha;
  ticket.call.beta = p.beta;
  ticket.row_weights = 1;
  ticket.col_weights = 2;
  ticket.step = 42;
  ticket.tolerance = {.sees_accumulator = p.route != Route::kOwn,
                      .alpha = p.alpha,
                      .beta = p.addend ? p.beta : 0,
                      .relative = 32 * format_of(accumulator_of(p.dtype)).unit,
                      .floor = 1024 * format_of(accumulator_of(p.dtype)).quantum(),
                      .stored_relative = 4 * format_of(p.dtype).unit,
                      .stored_floor = 512 * format_of(p.dtype).quantum()};
  return job;
}

void Rig::run(const Job& job) {
  const Matrices& out = job.operands.out;
  if (job.ticket.route == Route::kWide) kernels_->accumulate(job.operands, nullptr);
  if (job.ticket.route == Route::kOwn) {
    for_each_position(
        out, [&](Position at) { store_value(out.address(at), out.dtype, output_at(job, at)); });
    if (job.fault.stage != Fault::Stage::kNone) backend_->spoil(out, job.fault, nullptr);
  }
  kernels_->run(job, nullptr);
}

const Inspection& Rig::inspect(Job job, Position block) {
  job.goal = Job::Goal::kInspect;
  job.inspected = block;
  job.inspection = inspection_.get();
  *inspection_ = {};
  run(job);
  return *inspection_;
}

int Rig::letters() const {
  return static_cast<int>(std::ranges::count_if(
      backend_->outbox().memory->letters, [](const Letter& letter) { return letter.stamp != 0; }));
}

Flag Rig::flag(int letter) const {
  Flag body;
  std::memcpy(static_cast<void*>(&body), backend_->outbox().memory->letters[letter].body,
              sizeof body);
  return body;
}

uint64_t Rig::tally(Tally tally) const {
  return backend_->outbox()
      .memory->tallies[static_cast<int>(SensorId::kMatmul)][static_cast<int>(tally)];
}

double accumulator_at(const Matrices& a, const Matrices& b, Position at) {
  double sum = 0;
  for (int64_t k = 0; k < a.cols; ++k) {
    sum += a.value({at.batch, at.row, k}) * b.value({at.batch, k, at.col});
    const bool closes = k % 16 == 15 || k + 1 == a.cols;
    if (closes && a.dtype != DType::kFloat64) sum = static_cast<float>(sum);
  }
  return sum;
}

uint64_t output_bits_at(const Job& job, Position at) {
  uint64_t bits = 0;
  store_value(&bits, job.operands.out.dtype, output_at(job, at));
  return bits;
}

Sum exact_sum(const Job& job, const Matrices& block) {
  const float* s = weights_for(job.ticket.row_weights).values;
  const float* t = weights_for(job.ticket.col_weights).values;
  long double value = 0;
  long double energy = 0;
  for_each_position(block, [&](Position at) {
    const long double term = static_cast<long double>(block.value(at)) * s[at.row] * t[at.col];
    value += term;
    energy += term * term;
  });
  return {static_cast<double>(value), static_cast<double>(energy)};
}

Sum exact_product(const Job& job, const Operands& block) {
  const auto weighted = [&](const Matrices& band, int64_t k, uint32_t draw) {
    long double sum = 0;
    for (int64_t i = 0; i < band.rows; ++i) {
      long double value = band.value({0, i, k});
      if (band.dtype == DType::kFloat32) {
        const auto bits = static_cast<uint32_t>(band.bits({0, i, k}));
        value = bits_as<float>(job.ticket.arithmetic.rounding(bits));
      }
      sum += value * weights_for(draw).values[i];
    }
    return sum;
  };
  const Drift drift(job.ticket.arithmetic, block.a.cols);
  long double value = 0;
  long double energy = 0;
  for (int64_t k = 0; k < block.a.cols; ++k) {
    const long double term = weighted(block.a, k, job.ticket.row_weights) *
                             weighted(block.b.transposed(), k, job.ticket.col_weights);
    value += term * drift.gain(static_cast<double>(k));
    energy += term * term;
  }
  return {static_cast<double>(value), static_cast<double>(energy)};
}

bool same_bits(const Matrices& a, const Matrices& b) {
  bool same = a.batch == b.batch && a.rows == b.rows && a.cols == b.cols;
  for_each_position(a, [&](Position at) { same = same && a.bits(at) == b.bits(at); });
  return same;
}

bool same_bits(const BlockSums& a, const BlockSums& b) {
  using Words = std::array<uint64_t, sizeof(BlockSums) / 8>;
  return bits_as<Words>(a) == bits_as<Words>(b);
}

}  // namespace aegis::emulator
