// Keeps the small temporaries and views of the C++ that TorchInductor generates from call to call.
//
// Making a tensor costs about as much as a small layer's arithmetic. A graph has fixed shapes and
// no branches, so each place in the code asks for the same tensor every time. Whatever turns out
// to be an output is made afresh from then on: compiler.py passes each one through `escapes`.

#include <vector>

// The functions are static, because the loader would share inline ones between libraries.
namespace machin {

// A view keeps its base alive, which must not hold on to a large model's memory.
constexpr int64_t MAX_KEPT_BYTES = 32 << 10;

struct Slot {
  RAIIAtenTensorHandle tensor;
  const char *base = nullptr, *begin = nullptr, *end = nullptr;
  bool refused = false;

  void refuse() {
    tensor.reset();
    refused = true;
  }
};

static std::vector<Slot>& slots() {
  static thread_local std::vector<Slot> all;
  return all;
}

static Slot& slot_at(size_t place) {
  std::vector<Slot>& all = slots();
  if (place >= all.size()) all.resize(place + 1);
  return all[place];
}

static const char* address(AtenTensorHandle tensor) {
  return static_cast<const char*>(get_data_ptr_wrapper(tensor));
}

static AtenTensorHandle another_handle(AtenTensorHandle tensor) {
  AtenTensorHandle handle;
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_new_tensor_handle(tensor, &handle));
  return handle;
}

static void keep(Slot& slot, AtenTensorHandle tensor) {
  int64_t bytes;
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor, &bytes));
  if (bytes == 0 || bytes > MAX_KEPT_BYTES) return slot.refuse();
  slot.tensor = RAIIAtenTensorHandle(another_handle(tensor));
  slot.begin = address(tensor);
  slot.end = slot.begin + bytes;
}

static AOTITorchError empty_strided(size_t place, int64_t rank, const int64_t* sizes,
                                    const int64_t* strides, int32_t type, int32_t device,
                                    int32_t index, AtenTensorHandle* out) {
  Slot& slot = slot_at(place);
  if (slot.tensor.get()) return aoti_torch_new_tensor_handle(slot.tensor, out);
  const auto error = aoti_torch_empty_strided(rank, sizes, strides, type, device, index, out);
  if (error == AOTI_TORCH_SUCCESS && !slot.refused) keep(slot, *out);
  return error;
}

// The kept view holds its base's memory, so an equal address means that very memory, unless
// `share_memory_` has moved it.
static AtenTensorHandle view(size_t place, AtenTensorHandle base, int64_t rank,
                             const int64_t* sizes, const int64_t* strides, int64_t offset) {
  Slot& slot = slot_at(place);
  if (slot.tensor.get()) {
    if (slot.base == address(base) && slot.begin == address(slot.tensor))
      return another_handle(slot.tensor);
    slot.refuse();
  }
  AtenTensorHandle made = reinterpret_tensor_wrapper(base, rank, sizes, strides, offset);
  if (!slot.refused) {
    slot.base = address(base);
    keep(slot, made);
  }
  return made;
}

static AtenTensorHandle escapes(AtenTensorHandle output) {
  const char* data = address(output);
  for (Slot& slot : slots())
    if (slot.tensor.get() && slot.begin <= data && data < slot.end) slot.refuse();
  return output;
}

}  // namespace machin

#define aoti_torch_empty_strided(...) machin::empty_strided(__COUNTER__, __VA_ARGS__)
#define reinterpret_tensor_wrapper(...) machin::view(__COUNTER__, __VA_ARGS__)
