#include "measure/staging.hpp"

#include "ropejit/runtime.hpp"

namespace ropejit {

Staging::Staging(const WorkStream& stream, const Sample& sample, int device, int sets)
    : stream_(stream), sample_(sample), invocations_(sets, sample.invocation) {
  for (const Buffer& buffer : sample.buffers) {
    auto& copies = memory_.emplace_back();
    const int count = buffer.use == Buffer::Use::host_only ? 0
                      : buffer.use == Buffer::Use::table   ? 1
                                                           : sets;
    for (int set = 0; set < count; ++set) {
      copies.push_back(stream.allocate(buffer.bytes.size()));
      stream.copy(copies[set].get(), set == 0 ? buffer.bytes.data() : copies[0].get(),
                  buffer.bytes.size());
    }
  }
  for (int set = 0; set < sets; ++set) {
    invocations_[set].for_each_tensor([&](Tensor& tensor) {
      for (std::size_t i = 0; i < memory_.size(); ++i) {
        if (memory_[i].empty() || !sample.buffers[i].holds(tensor.data)) continue;
        const std::ptrdiff_t offset =
            static_cast<char*>(tensor.data) - sample.buffers[i].bytes.data();
        tensor.data = memory_[i][set % memory_[i].size()].get() + offset;
        tensor.device = device;
        return;
      }
    });
  }
  const Invocation& first = invocations_[0];
  if (first.shift || !first.gradients.empty()) {
    const std::size_t floats =
        first.shift ? workspace_size(*first.shift) : workspace_size(first.call);
    workspace_ = stream.allocate(floats * sizeof(float));
    stream.fill(workspace_.get(), kUnwritten, floats * sizeof(float));
    for (Invocation& invocation : invocations_) {
      invocation.workspace = {
          workspace_.get(), DType::fp32, {static_cast<std::int64_t>(floats)}, {}, device};
    }
  }
  stream.wait();
}

char* Staging::address(std::size_t index) const {
  return memory_[index].empty() ? nullptr : memory_[index][0].get();
}

void Staging::reset() const {
  for (std::size_t i = 0; i < memory_.size(); ++i) {
    const Buffer& buffer = sample_.buffers[i];
    if (buffer.use == Buffer::Use::written)
      stream_.copy(address(i), buffer.bytes.data(), buffer.bytes.size());
  }
}

Results Staging::download() const {
  Results results(memory_.size());
  for (std::size_t i = 0; i < memory_.size(); ++i) {
    if (sample_.buffers[i].use != Buffer::Use::written) continue;
    results[i].resize(sample_.buffers[i].bytes.size());
    stream_.copy(results[i].data(), address(i), results[i].size());
  }
  stream_.wait();
  return results;
}

}  // namespace ropejit
