// Every parser of ours on damaged input. Under the sanitizers, these also find what corrupts
// memory.
#include <sys/socket.h>

#include <deque>
#include <fstream>
#include <thread>

#include "aegis/fused_attention.h"
#include "aegis/job.h"
#include "aegis/replay.h"
#include "aegis/report.h"
#include "evidence/bundle.h"
#include "evidence/record_parser.h"
#include "fixtures.h"
#include "inject/drill.h"
#include "mutation.h"
#include "preflight/memory_fault.h"
#include "ranks/links.h"

namespace aegis::testing::fuzzing {
namespace {

namespace fs = std::filesystem;

std::string content_of(const fs::path& path) {
  return concat(std::ifstream(path, std::ios::binary).rdbuf());
}

void overwrite(const fs::path& path, std::string_view content) {
  fs::remove(path);
  std::ofstream(path, std::ios::binary) << content;
}

/// `parse` must return or throw `std::invalid_argument`, and each must happen.
template <typename Parse>
void fuzz_text(const std::vector<std::string>& samples, int64_t rounds, const Parse& parse) {
  Mutator mutate;
  int64_t refused = 0;
  for (int64_t round = 0; round < Mutator::rounds(rounds); ++round) {
    const std::string text = mutate.text(mutate.pick(samples), samples);
    SCOPED_TRACE(text);
    try {
      parse(text);
    } catch (const std::invalid_argument&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 0);
  EXPECT_LT(refused, Mutator::rounds(rounds));
}

class Fuzz : public GuardTest {
 protected:
  Fuzz() {
    call_.rule.scale = 0.125;
    for (TensorView* view : {&call_.q, &call_.k, &call_.v, &call_.grad_out, &call_.out, &call_.lse,
                             &call_.grad_q, &call_.grad_k, &call_.grad_v}) {
      const DType dtype = view == &call_.lse ? DType::kFloat32 : DType::kBFloat16;
      const int64_t width = view == &call_.lse ? 1 : 64;
      void* data = heads_.emplace_back(dtype, 8, width, heads_.size()).view().data;
      *view = TensorView::dense(data, dtype, {1, 1, 8, width});
    }
  }

  /// Two steps with a drill, as one attempt.
  std::vector<Finding> run_drill(const std::string& drill) {
    options().inject = drill;
    Guard guard(options());
    MatmulSensor matmul(guard, [](const Matmul& call) { multiply(call); });
    AttentionSensor attention(guard, attend);
    FusedAttention fused(guard);
    for (int step = 0; step < 2; ++step) {
      matmul({.a = a_.view(), .b = b_.view(), .addend = {}, .out = out_.view()});
      if (drill.contains("scores")) {
        fused.backward(call_, fused.forward(call_));
      } else if (drill.contains("attention")) {
        attend(call_);
        attention.after_backward(call_);
      }
      guard.step();
    }
    guard.close();
    return guard.findings();
  }

  static void attend(const Attention& call) {
    FusedAttention plain;
    plain.backward({call}, plain.forward({call}));
  }

  Mutator mutate_;

 private:
  Matrix a_{DType::kFloat32, 9, 16, 1};
  Matrix b_{DType::kFloat32, 16, 12, 2};
  Matrix out_{DType::kFloat32, 9, 12};
  std::deque<Matrix> heads_;
  Attention call_;
};

TEST_F(Fuzz, Budgets) {
  fuzz_text({"0.4%", "full", " 100% ", "1e-3%"}, 3000, [](const std::string& text) {
    const double share = parse_budget(text).value_or(1);
    EXPECT_TRUE(share > 0 && share <= 1);
  });
}

TEST_F(Fuzz, MemoryDrills) {
  const auto backend = make_cpu_backend(kArenaPage);
  fuzz_text({"flip:8:3", "stuck0:0:63", "stuck1:16:0", "alias:8:64"}, 3000,
            [&](const std::string& text) {
              std::vector<uint64_t> memory(16);
              try {
                MemoryFault(text).strike(*backend, memory.data(), 128);
              } catch (const std::out_of_range& error) {
                EXPECT_TRUE(std::string_view(error.what()).contains("outside the tested memory"));
              }
            });
}

TEST_F(Fuzz, AnyDrillThatIsAcceptedCanBeRun) {
  const std::vector<std::string> samples{
      "site=matmul,step=1,rank=0,value=add:0.01,shape=stride:3",
      "site=store:forward,rate=1,value=bits:3,seed=7,shape=run4",
      "site=matmul,always,value=scale:1.5,shape=sm:0",
      "site=attention:dV,range=0:8,value=bit:30,shape=block",
      "site=scores:backward,step=0,value=unwritten,shape=stride:1"};
  fuzz_text(samples, 2000, [&](const std::string& text) {
    const Drill drill = parse_drill(text);
    EXPECT_TRUE(drill.step || drill.rate || drill.always);
    for (const Finding& finding : run_drill(text))
      EXPECT_EQ(Json::parse(finding.json)["drill"], true);
    fs::remove_all(options().out);
  });
}

TEST_F(Fuzz, OurRecordParserAgreesWithTheLibrarys) {
  const std::string sample = run_drill("site=matmul,step=1,value=nan").at(0).json;
  for (int64_t round = 0; round < Mutator::rounds(300); ++round) {
    const std::string text = mutate_.text(sample);
    const Json expected = Json::parse(text, nullptr, false);
    try {
      EXPECT_EQ(parse_record(text), expected) << text;
    } catch (const std::runtime_error&) {
      EXPECT_TRUE(expected.is_discarded()) << text;
    }
  }
}

TEST_F(Fuzz, NoDamagedFileHidesAWrongResultInAnother) {
  const fs::path out = options().out;
  const auto real = [&](const char* drill) {
    Json finding = Json::parse(run_drill(drill).at(0).json);
    finding["drill"] = false;
    overwrite(out / concat("attempt-", finding["attempt"].get<int>()) /
                  (finding["process"].get<std::string>() + ".findings.jsonl"),
              to_text(finding));
    return finding["id"];
  };
  real("site=matmul,step=1,value=nan");
  CheckpointLog saves(out, 0, 0);
  saves.begin("checkpoint", 1);
  saves.complete("checkpoint");
  ASSERT_EQ(acknowledge(out, {}, {"user", "note", ""}).size(), 1);
  real("site=attention:dV,step=1,value=nan");
  std::vector<fs::path> files;
  for (const auto& entry : fs::recursive_directory_iterator(out)) {
    if (entry.path().native().contains(".json") && entry.path().filename() != kCaseFile)
      files.push_back(entry);
  }
  std::ranges::sort(files);
  ASSERT_EQ(files.size(), 6);
  const Json intact = real("site=matmul,always,value=nan");

  for (int64_t round = 0; round < Mutator::rounds(300); ++round) {
    const fs::path& file = mutate_.pick(files);
    const std::string before = content_of(file);
    const std::string damaged =
        round % 4 == 0 ? mutate_.text(before) : to_text(mutate_.json(Json::parse(before)));
    overwrite(file, damaged);
    SCOPED_TRACE(damaged);
    Json runs;
    EXPECT_NO_THROW(runs = Json::parse(read_runs({out})));
    ASSERT_EQ(runs["status"]["code"], 1);
    ASSERT_TRUE(std::ranges::any_of(runs["runs"][0]["report"]["findings"],
                                    [&](const Json& one) { return one["id"] == intact; }));
    overwrite(file, before);
  }
}

class FuzzBundle : public Fuzz, public ::testing::WithParamInterface<const char*> {
 protected:
  std::string damage_tensors(const std::string& file) {
    uint64_t length = 0;
    std::memcpy(&length, file.data(), sizeof length);
    Json header = Json::parse(file.substr(sizeof length, length));
    // The digest would refuse nearly all damage before the code behind it has seen any.
    header.erase("__metadata__");
    const std::string data = file.substr(sizeof length + length);
    const size_t part = mutate_.below(3);
    const std::string text = to_text(part == 0 ? mutate_.json(header) : header);
    length = text.size();
    const std::string start = std::string(reinterpret_cast<char*>(&length), sizeof length) + text;
    return (part == 1 ? mutate_.text(start) : start) + (part == 2 ? mutate_.bytes(data) : data);
  }
};

INSTANTIATE_TEST_SUITE_P(Fuzz, FuzzBundle,
                         ::testing::Values("matmul", "attention:dV", "scores:backward"));

TEST_P(FuzzBundle, IsShownOrRefused) {
  const auto findings = run_drill(concat("site=", GetParam(), ",step=1,value=add:8"));
  const fs::path bundle =
      options().out / Json::parse(findings.at(0).json)["evidence"].get<std::string>();
  ASSERT_EQ(Json::parse(describe_bundle(bundle))["replayable"], true);
  const std::string description = content_of(bundle / kCaseFile);
  const std::string tensors = content_of(bundle / kTensorsFile);
  Bench bench;
  bench.attention = attend;
  bench.matmul = [](const Matmul& call) {
    if (as_matrices(call.out).size() > 1 << 12 || as_matrices(call.a).size() > 1 << 12)
      throw std::runtime_error("too slow for a test");
    multiply(call);
  };

  for (int64_t round = 0; round < Mutator::rounds(150); ++round) {
    const std::string text =
        round % 3 == 0 ? description : to_text(mutate_.json(Json::parse(description)));
    overwrite(bundle / kCaseFile, text);
    overwrite(bundle / kTensorsFile, round % 3 == 0 ? damage_tensors(tensors) : tensors);
    SCOPED_TRACE(text);
    const Json report = Json::parse(round % 10 == 1 ? replay_bundle(bundle, bench, {1, 0})
                                                    : describe_bundle(bundle));
    if (report["replayable"] == false) {
      ASSERT_EQ(report.at("result"), "skipped");
    }
  }
}

constexpr const char* kLoopback = "127.0.0.1";

/// Gives up after a minute.
template <typename Done>
bool eventually(const Done& done) {
  for (int tries = 0; tries < 60'000; ++tries) {
    if (done()) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return false;
}

TEST_F(Fuzz, ADamagedStreamOfMessagesEndsAtMostItsLink) {
  const Message::Header header{Message::Kind::kReplicas, 8, 5};
  const std::string frame =
      std::string(reinterpret_cast<const char*>(&header), sizeof header) + "12345678";
  for (int64_t round = 0; round < Mutator::rounds(100); ++round) {
    Links receiver(0, 2, kLoopback);
    const std::string stream = concat(frame, mutate_.text(concat(frame, frame)));
    {
      Links sender(1, 2, kLoopback);
      sender.dial(0, receiver.text());
      ASSERT_TRUE(eventually([&] {
        receiver.pump();
        sender.pump();
        return !receiver.linked().empty();
      }));
      ASSERT_EQ(send(sender.interests().at(1).fd, stream.data(), stream.size(), 0), stream.size());
    }
    size_t bytes = 0;
    ASSERT_TRUE(eventually([&] {
      const Links::News news = receiver.pump();
      for (const auto& [peer, message] : news.messages) bytes += message.bytes();
      return news.lost == std::vector{1};
    }));
    EXPECT_TRUE(bytes >= frame.size() && bytes <= stream.size());
  }
}

TEST_F(Fuzz, ARankOutlastsDamagedMessagesAndStillHearsTheOrderToStop) {
  // A damaged fingerprint is a real difference, as far as a rank can tell.
  options().on_sdc = OnSdc::kReport;
  Guard guard(options());
  Ranks ranks(guard, {});
  MatmulSensor matmul(guard, [](const Matmul& call) { multiply(call); });
  std::optional<Links> peer(std::in_place, 1, 2, kLoopback);
  peer->dial(0, ranks.join(0, 2, kLoopback));
  ranks.set_data_parallel(ranks.group(std::array{0, 1}));
  const auto hears = [&](Message::Kind kind, const auto& react) {
    return eventually([&] {
      const Links::News news = peer->pump();
      for (const auto& [rank, message] : news.messages) react(message);
      return std::ranges::any_of(news.messages, [&](auto& one) { return one.second.kind == kind; });
    });
  };
  // The peer is a replica that says what it hears, at first without damage.
  const auto echo = [&](Message message) {
    const size_t damage = message.number < 4 ? 0 : mutate_.below(8);
    if (damage == 1) message.kind = static_cast<Message::Kind>(1 + mutate_.below(9));
    if (damage == 2)
      message.number = mutate_.pick(std::array<int64_t, 4>{INT64_MIN, -1, 0, INT64_MAX});
    if (damage == 3) message.body = mutate_.text(message.body);
    if (damage >= 6) message.body = mutate_.bytes(message.body);
    peer->send(0, message);
  };

  const Matrix a(DType::kFloat32, 8, 8, 1);
  const Matrix out(DType::kFloat32, 8, 8);
  std::vector<Parameter> parameters(4);
  int64_t weight = 0;
  for (int64_t round = 0; round < Mutator::rounds(30); ++round) {
    for (int step = 0; step < 8; ++step) {
      matmul({.a = a.view(), .b = a.view(), .addend = {}, .out = out.view()});
      ++weight;
      for (uint64_t key = 0; Parameter& parameter : parameters) {
        parameter.key = ++key;
        parameter.version = weight;
        parameter.weight.data = &weight;
        parameter.weight.element_bytes = sizeof weight;
      }
      ranks.show(parameters, Timing::kAfterUpdate, 4);
      guard.step();
    }
    ASSERT_TRUE(hears(Message::Kind::kReplicas, echo));
  }
  peer->send(0, {Message::Kind::kStop, 1});
  EXPECT_TRUE(hears(Message::Kind::kStop, echo));
  peer.reset();
  guard.close();
  const Json report = Json::parse(guard.report());
  EXPECT_GT(report["coverage"]["replica"]["checked"], 0);
  for (const auto& [warning, count] : report["warnings"].items())
    EXPECT_TRUE(warning.contains("rank 1 sent a malformed message")) << warning;
}

}  // namespace
}  // namespace aegis::testing::fuzzing
