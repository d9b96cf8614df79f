// Reads one kernel out of the PTX that nvcc writes.
#include <map>
#include <set>
#include <unordered_map>

#include <utility>

#include "machine.h"

namespace ptx {
namespace {

using Token = std::string_view;

std::vector<Token> tokenise(std::string_view text) {
  const auto in_word = [](char c) { return std::isalnum(u8(c)) || c == '_' || c == '$' || c == '%' || c == '.'; };
  std::vector<Token> tokens;
  for (size_t at = 0, end; at < text.size(); at = end) {
    end = at + 1;
    if (text.substr(at, 2) == "//") {
      end = text.find('\n', at);
    } else if (!std::isspace(u8(text[at]))) {
      while (in_word(text[at]) && end < text.size() && (in_word(text[end]) || text.substr(end, 2) == "::")) {
        end += text[end] == ':' ? 2 : 1;
      }
      tokens.push_back(text.substr(at, end - at));
    }
  }
  return tokens;
}

u32 round_up(u32 value, u32 multiple) { return (value + multiple - 1) / multiple * multiple; }

class Parser {
 public:
  Parser(std::string_view module, const std::string& name) : tokens_(tokenise(module)) {
    kernel_.name = name;
    while (kernel_.initial_slots.size() < kFixedSlots) new_slot(kPoison, false);
    auto& names = scopes_.emplace_back().names;
    names["_"] = {kSink};
    names["%laneid"] = {kLaneId};
    for (const auto& [prefix, slot] :
         {std::pair{"%tid.", kTid}, {"%ntid.", kNtid}, {"%ctaid.", kCtaid}, {"%nctaid.", kNctaid}}) {
      for (u32 axis = 0; axis < 3; ++axis) names[join(prefix, "xyz"[axis])] = {slot + axis};
    }
  }

  Kernel parse() {
    // Variables outside any function are declared when the kernel first names them.
    for (int depth = 0; !(accept(".entry") && accept(kernel_.name));) {
      const Token token = next();
      depth += (token == "{") - (token == "}");
      if (depth > 0 || (token != ".shared" && token != ".const" && token != ".global")) continue;
      size_t name = at_;
      while (tokens_.at(name)[0] == '.' || std::isdigit(tokens_[name][0])) ++name;
      module_variables_[tokens_[name]] = at_ - 1;
    }
    expect("(");
    while (!accept(")")) variable(), accept(",");
    while (peek() != "{") {
      const Token directive = next();
      if (directive != ".maxntid" && directive != ".reqntid") continue;
      for (kernel_.max_threads = number(); accept(",");) kernel_.max_threads *= number();
    }
    do statement();
    while (scopes_.size() > 1);
    kernel_.code.emplace_back().flow = Flow::kExit;
    if (!unknown_.empty()) {
      std::string list;
      for (const Token mnemonic : unknown_) list += join(" ", mnemonic);
      fail("unknown instruction:", list);
    }
    if (dynamic_shared_.low != kSink) {
      kernel_.static_shared_bytes = round_up(kernel_.static_shared_bytes, dynamic_alignment_);
      kernel_.initial_slots[dynamic_shared_.low].fill(kSharedBegin + kernel_.static_shared_bytes);
    }
    share_slots(kernel_, is_register_);
    return std::move(kernel_);
  }

 private:
  struct Scope {
    std::unordered_map<std::string, Operand> names;
    std::map<Token, bool> numbered;  // the prefixes of `%r<9>`, and whether they have 64 bits
    std::map<Token, u32> labels;
    std::vector<std::pair<u32, Token>> branches;
  };

  Token peek() const { return at_ < tokens_.size() ? tokens_[at_] : (fail("the PTX has no such kernel"), ""); }
  Token next() { return peek(), tokens_[at_++]; }
  bool accept(Token token) { return peek() == token && ++at_; }
  void expect(Token token) {
    if (!accept(token)) fail("unknown syntax: `", peek(), "` after `", tokens_[at_ - 1], "`");
  }

  u64 number() {
    if (accept("-")) return -number();
    const std::string text(next());
    if (!std::isdigit(text[0]) || text.find('.') != text.npos) fail("unknown syntax: `", text, "` as a number");
    const bool is_float = text.size() > 2 && std::strchr("fFdD", text[1]);
    return is_float ? std::stoull(text.substr(2), nullptr, 16) : std::stoull(text, nullptr, 0);
  }

  u32 new_slot(u32 value, bool is_register) {
    kernel_.initial_slots.emplace_back().fill(value);
    is_register_.push_back(is_register);
    return is_register_.size() - 1;
  }

  Operand new_register(bool wide) { return {new_slot(kPoison, true), wide ? new_slot(kPoison, true) : kSink}; }

  Operand constant(u64 value) {
    const auto word = [&](u32 bits) {
      return constants_.contains(bits) ? constants_[bits] : constants_[bits] = new_slot(bits, false);
    };
    return {word(value), word(value >> 32)};
  }

  // Such as `.shared .align 4 .b8 name[64]`. The name stands for its address within its space.
  Operand variable() {
    const Token space = next();
    const u32 stated_alignment = accept(".align") ? number() : 0;
    const u32 element_bytes = std::stoi(std::string(next().substr(2))) / 8;
    const u32 alignment = std::max(stated_alignment, element_bytes);
    while (peek()[0] == '.') accept(".align") ? number() : next().size();  // what a pointer points to
    Operand& named = scopes_[0].names[std::string(next())];
    u32 bytes = element_bytes;
    if (accept("[")) bytes *= peek() == "]" ? 0 : number(), expect("]");
    const auto place = [&](u32 used) { return round_up(used, alignment); };
    const auto append = [&](u32& used) { return (used = place(used) + bytes) - bytes; };
    if (space == ".param") {
      kernel_.parameters.push_back({append(parameter_bytes_), bytes});
      return named = constant(kernel_.parameters.back().offset);
    }
    if (space == ".local") return named = constant(append(kernel_.local_bytes));
    if (space == ".shared" && bytes) return named = constant(kSharedBegin + append(kernel_.static_shared_bytes));
    if (space == ".shared") {
      if (dynamic_shared_.low == kSink) dynamic_shared_ = {new_slot(0, false), constant(0).high};
      dynamic_alignment_ = std::max(dynamic_alignment_, alignment);
      return named = dynamic_shared_;
    }
    // A global variable lies in constant memory too, at its generic address, so a store to it is refused.
    const u32 begin = place(kernel_.constant_memory.size());
    kernel_.constant_memory.resize(begin + bytes);
    if (accept("=")) {
      accept("{");
      for (u32 at = begin; at == begin || accept(","); at += element_bytes) {
        const u64 value = number();
        std::memcpy(&kernel_.constant_memory.at(at), &value, element_bytes);
      }
    }
    return named = constant(begin + (space == ".global" ? window_of(Space::kConst) : 0));
  }

  Operand value() {
    if (peek() == "-" || std::isdigit(peek()[0])) return constant(number());
    const std::string name(next());
    const Token prefix = Token(name).substr(0, name.find_last_not_of("0123456789") + 1);
    for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
      if (const auto found = scope->names.find(name); found != scope->names.end()) return found->second;
      if (scope->numbered.contains(prefix)) return scope->names[name] = new_register(scope->numbered.at(prefix));
    }
    if (!module_variables_.contains(name)) fail("unknown operand: ", name);
    const size_t resume = std::exchange(at_, module_variables_.at(name));
    const Operand operand = variable();
    at_ = resume;
    return operand;
  }

  void operand(std::vector<Operand>& flat) {
    if (const Token opening = peek(); accept("{") || accept("[")) {
      do operand(flat);
      while (accept(","));
      return expect(opening == "{" ? "}" : "]");
    }
    flat.push_back(value());
    if (accept("+")) flat.back().offset = number();
    if (accept("|")) operand(flat);
  }

  void statement() {
    if (accept("{")) {
      scopes_.emplace_back();
    } else if (accept("}")) {
      close_scope();
    } else if (accept(".reg")) {
      const bool wide = next().ends_with("64");
      do {
        const Token name = next();
        if (accept("<")) {
          scopes_.back().numbered[name] = wide, number(), expect(">");
        } else {
          scopes_.back().names[std::string(name)] = new_register(wide);
        }
      } while (accept(","));
    } else if (peek() == ".shared" || peek() == ".local") {
      variable();
    } else if (accept(".pragma")) {
      while (next() != ";") continue;
    } else if (peek() == ".param") {
      fail("unknown instruction: call");
    } else if (at_ + 1 < tokens_.size() && tokens_[at_ + 1] == ":") {
      scopes_.back().labels[next()] = kernel_.code.size();
      labelled_ = accept(":");
    } else if (!accept(";")) {
      instruction();
    }
  }

  void close_scope() {
    const Scope scope = std::move(scopes_.back());
    scopes_.pop_back();
    for (const auto& [index, label] : scope.branches) {
      if (scope.labels.contains(label)) {
        kernel_.code[index].target = scope.labels.at(label);
      } else {
        if (scopes_.size() == 1) fail("unknown label: ", label);
        scopes_.back().branches.emplace_back(index, label);
      }
    }
  }

  void instruction() {
    Instruction in;
    in.is_label = std::exchange(labelled_, false);
    const char* begin = peek().data();
    if (accept("@")) in.guard_negated = accept("!"), in.guard = value().low;
    in.mnemonic = next();
    if (in.mnemonic == "bra" || in.mnemonic == "bra.uni") {
      in.flow = Flow::kBranch;
      scopes_.back().branches.emplace_back(kernel_.code.size(), next());
    } else if (in.mnemonic == "ret" || in.mnemonic == "exit") {
      in.flow = Flow::kExit;
    } else {
      for (bool more = peek() != ";"; more; more = accept(",")) {
        const size_t before = in.operands.size();
        operand(in.operands);
        in.shape.push_back(in.operands.size() - before);
      }
      if (!decode(in)) unknown_.insert(in.mnemonic);
    }
    in.text = {begin, peek().data()};
    expect(";");
    kernel_.code.push_back(std::move(in));
  }

  const std::vector<Token> tokens_;
  size_t at_ = 0;
  Kernel kernel_;
  std::vector<Scope> scopes_;
  std::map<Token, size_t> module_variables_;
  std::map<u32, u32> constants_;
  std::vector<bool> is_register_;
  std::set<Token> unknown_;
  Operand dynamic_shared_;
  u32 dynamic_alignment_ = 1, parameter_bytes_ = 0;
  bool labelled_ = false;
};

}  // namespace

Kernel parse_kernel(std::string_view module, const std::string& name) { return Parser(module, name).parse(); }

}  // namespace ptx
