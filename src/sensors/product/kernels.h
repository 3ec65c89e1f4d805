// The boundary between the check of products and a back end's kernels.
#pragma once

#include "backend/backend.h"
#include "graphs/draw.h"
#include "sensors/matmul/arithmetic.h"
#include "sensors/product/problem.h"

namespace aegis {

/// Everything the verifier must know to run a call again. Its pointers only give the alignment.
struct ProductTicket {
  static constexpr uint64_t kMark = 0xFFFF'7072'6F64'7563;

  /// Tells these letters from the matmul sensor's others, which start with an address.
  uint64_t mark = kMark;
  const ProductOperator* op = nullptr;
  /// The addend never overlaps the output here.
  ProductProblem problem;
  bool in_place = false;
  bool fast_accumulation = false;
  Arithmetic arithmetic;
  Tolerance tolerance;
  uint64_t mode = 0;
  uint32_t row_weights = 0;
  uint32_t col_weights = 0;
  uint32_t site = 0;
  float widening = 1;
  int64_t step = 0;

  /// In a CUDA graph: fills in what the device has drawn.
  AEGIS_HD void take(const Draw& draw) {
    tolerance.widen(widening = draw.widening);
    row_weights = row_draw(draw.bits);
    col_weights = col_draw(draw.bits);
    step = draw.step;
  }
};

/// The body of a letter: the worst tile of one call.
struct ProductFlag {
  ProductTicket ticket;
  Tile tile;
  BlockSums sums;
  double score = 0;
  uint32_t flagged_tiles = 0;
  uint32_t judged_tiles = 0;
};

struct TileRecord {
  BlockSums sums;
  double score = 0;
  bool exists = false;
};

struct ProductJob {
  ProductTicket ticket;
  Weights row_weights;
  Weights col_weights;
  Outbox outbox;
  /// If set, it gets the sums of the first tile, and nothing is posted.
  BlockSums* inspection = nullptr;
  /// In a CUDA graph: whether to check this time, and with which weights.
  Draw* draw = nullptr;
  /// Scratch memory: each band's weighted sums over its lines, a record for each tile, and a word
  /// that says whether any record needs a second look.
  void* band_sums = nullptr;
  TileRecord* records = nullptr;
  uint32_t* remarkable = nullptr;
};

class ProductKernels {
 public:
  ProductKernels() = default;
  ProductKernels(const ProductKernels&) = delete;
  ProductKernels& operator=(const ProductKernels&) = delete;
  virtual ~ProductKernels() = default;

  /// The scratch memory that the sums of one band take, which is a multiple of 8.
  [[nodiscard]] virtual size_t band_bytes(const ProductProblem& problem) const = 0;
  /// Scores every tile, and posts the worst with its evidence if it is flagged.
  virtual void run(const ProductJob& job, Stream stream) = 0;
  /// Copies values and scales between two factors of one shape.
  virtual void copy(const Factor& to, const Factor& from, Stream stream) = 0;

  /// Runs the ticket's problem, with scratch memory from the host.
  void check(const ProductTicket& ticket, Backend& backend, Host& host,
             BlockSums* inspection = nullptr, Draw* draw = nullptr);
};

std::unique_ptr<ProductKernels> make_product_kernels(Device device);
std::unique_ptr<ProductKernels> make_cpu_product_kernels();
std::unique_ptr<ProductKernels> make_cuda_product_kernels(int index);

}  // namespace aegis
