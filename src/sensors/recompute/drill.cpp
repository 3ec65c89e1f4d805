#include "sensors/recompute/drill.h"

#include "sensors/recompute/words.h"

namespace aegis {

void drill_tensor(Session& session, const RawTensor& tensor, std::string_view part, int64_t step) {
  const RawTensor sorted = in_memory_order(tensor);
  const Words words = words_of(sorted);
  if (!tensor.typed || words.rank != 0 || words.bytes == 0) return;
  const int64_t cols = tensor.rank == 0 ? 1 : sorted.shape[tensor.rank - 1];
  const Matrices target = Matrices::dense(tensor.data, tensor.dtype, 1,
                                          words.bytes / tensor.element_bytes / cols, cols);
  const auto shot = session.injector().due(part, step);
  if (!shot) return;
  Backend* backend = session.devices().get(tensor.device);
  if (backend == nullptr) throw std::runtime_error("the device is not supported");
  Stream stream = session.host().stream(tensor.device);
  if (backend->capturing(stream)) return;
  const Target aimed{target, {}, tensor.dtype, hash_of(target.rows, target.cols, target.dtype)};
  if (const auto fault = session.injector().aim(*shot, aimed, *backend, stream))
    backend->spoil(target, *fault, stream);
}

}  // namespace aegis
