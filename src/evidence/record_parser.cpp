// An ordered object copies all that it holds whenever it grows, which takes most of the time of
// the library's own parser. This one makes each object once, at its final size.
#include "evidence/record_parser.h"

#include <stdexcept>
#include <vector>

namespace aegis {
namespace {

constexpr size_t kDeepestNesting = 16;
/// A report adds `acknowledged` and `blame` to a finding.
constexpr size_t kAddedMembers = 2;

class Builder final : public Json::json_sax_t {
 public:
  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(int64_t value) override { return add(value); }
  bool number_unsigned(uint64_t value) override { return add(value); }
  bool number_float(double value, const std::string& /*text*/) override { return add(value); }
  bool string(std::string& value) override { return add(value); }
  bool binary(Json::binary_t& /*value*/) override { return false; }

  bool key(std::string& name) override {
    names_.push_back(name);
    return true;
  }

  bool start_object(size_t /*size*/) override { return start(); }
  bool start_array(size_t /*size*/) override { return start(); }

  bool end_object() override {
    const size_t first = starts_.back();
    const size_t size = values_.size() - first;
    Json::object_t members;
    members.reserve(size + (starts_.size() == 1 ? kAddedMembers : 0));
    const size_t first_name = names_.size() - size;
    for (size_t index = 0; index < size; ++index)
      members[names_[first_name + index]] = std::move(values_[first + index]);
    names_.resize(first_name);
    return finish(std::move(members));
  }

  bool end_array() override {
    const auto first = values_.begin() + static_cast<ptrdiff_t>(starts_.back());
    return finish(Json::array_t(std::move_iterator(first), std::move_iterator(values_.end())));
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& /*error*/) override {
    return false;
  }

  Json take() { return std::move(values_.back()); }

 private:
  bool add(Json value) {
    values_.push_back(std::move(value));
    return true;
  }

  bool start() {
    if (starts_.size() > kDeepestNesting) throw std::runtime_error("it is nested too deeply");
    starts_.push_back(values_.size());
    return true;
  }

  bool finish(Json container) {
    values_.resize(starts_.back());
    starts_.pop_back();
    return add(std::move(container));
  }

  /// The members of the containers that are open, and where each container's begin.
  std::vector<Json> values_;
  std::vector<std::string> names_;
  std::vector<size_t> starts_;
};

}  // namespace

Json parse_record(std::string_view text) {
  Builder builder;
  if (!Json::sax_parse(text, &builder)) throw std::runtime_error("cut off or damaged");
  return builder.take();
}

}  // namespace aegis
