#include "compile.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <vector>

#include "fault.h"

namespace stand_in {
namespace {

using Words = std::vector<std::string>;

// A test may have loaded the driver through a link.
std::string driver_path() {
    Dl_info info;
    dladdr(reinterpret_cast<void*>(&driver_path), &info);
    char resolved[PATH_MAX];
    return realpath(info.dli_fname, resolved) ? resolved : info.dli_fname;
}

// The headers and the cache are beside the driver.
std::string beside_driver(const std::string& name) {
    const std::string path = driver_path();
    return path.substr(0, path.rfind('/') + 1) + name;
}

std::string read_file(const std::string& path) {
    std::ostringstream text;
    text << std::ifstream(path).rdbuf();
    return text.str();
}

void write_file(const std::string& path, const std::string& text) {
    if (!(std::ofstream(path) << text << std::flush)) fail(INVALID_IMAGE, "cannot write %s", path.c_str());
}

Words compile_options() {
    Words options = {
        "-O1", "-shared", "-fPIC", "-fno-plt", "-fvisibility=hidden", "-pipe", "-Wl,-z,defs",
        "-fno-builtin", "-fno-exceptions", "-fno-strict-aliasing", "-fno-math-errno", "-ffp-contract=off",
        // A fault is thrown through the kernel's frames.
        "-fasynchronous-unwind-tables",
        // The driver defines the hooks, and `-nostdlib` keeps the sanitizers' own runtimes out.
        "-fsanitize=thread,alignment", "-fno-sanitize-recover=alignment", "-nostdlib",
        "--param=tsan-instrument-func-entry-exit=0",
        // g++ does not check a struct that a call passes or returns straight from or to memory.
        "-D__global__=__attribute__((flatten, noinline))", "-D__launch_bounds__(...)=",
    };
#ifdef __x86_64__
    if (__builtin_cpu_supports("fma")) options.push_back("-mfma");
#endif
    return options;
}

// The compiler's messages go to our stderr.
void run_compiler(Words words) {
    words.insert(words.begin(), {"c++", "-std=c++17"});
    std::vector<char*> arguments;
    for (std::string& word : words) arguments.push_back(word.data());
    arguments.push_back(nullptr);
    pid_t child;
    if (posix_spawnp(&child, arguments[0], nullptr, nullptr, arguments.data(), environ) != 0) {
        fail(INVALID_IMAGE, "cannot start c++");
    }
    int status = -1;
    while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
    if (status != 0) fail(INVALID_IMAGE, "compile error: see the compiler's messages above");
}

// `head` is a kernel's definition from `__global__` up to its body.
std::string entry_for(const std::string& head) {
    const size_t parameters = head.rfind('('), name_end = head.find_last_not_of(" \n", parameters - 1) + 1;
    const size_t name_start = head.find_last_of(" \n)", name_end - 1) + 1;
    const std::string name = head.substr(name_start, name_end - name_start);
    std::string bounds = "()";
    if (const size_t keyword = head.find("__launch_bounds__"); keyword != std::string::npos) {
        const size_t open = head.find('(', keyword);
        bounds = head.substr(open, head.rfind(')', name_start) + 1 - open);
    }
    return "extern \"C\" __attribute__((visibility(\"default\"))) const StandInEntry stand_in_entry_" + name +
           " = StandInKernel<" + name + ">::entry" + bounds + ";\n";
}

std::string entries_for(const std::string& preprocessed) {
    std::string entries;
    for (size_t at = 0; (at = preprocessed.find("__global__", at)) != std::string::npos;) {
        const size_t end = preprocessed.find_first_of(";{", at);
        const bool has_body = end != std::string::npos && preprocessed[end] == '{';
        if (has_body) entries += entry_for(preprocessed.substr(at, end - at));
        at = end;
    }
    return entries;
}

// Kernels are looked for after preprocessing, which removes comments and expands the source's macros.
// The source stays in the cache, for the line numbers in messages.
void compile(const std::string& source, const std::string& stem) {
    const std::string original = stem + ".cu", expanded = stem + ".cpp", unfinished = stem + ".tmp";
    write_file(original, source);
    run_compiler({"-E", "-include", beside_driver("prelude.h"), "-x", "c++", original, "-o", expanded});
    const std::string preprocessed = read_file(expanded);
    write_file(expanded, preprocessed + entries_for(preprocessed));
    Words words = compile_options();
    words.insert(words.end(), {expanded, "-o", unfinished, driver_path(), "-lm", "-lc", "-lgcc"});
    run_compiler(words);
    unlink(expanded.c_str());
    rename(unfinished.c_str(), (stem + ".so").c_str());
}

std::string cache_key(const std::string& source) {
    std::string inputs = source + read_file(beside_driver("prelude.h")) + read_file(beside_driver("module_abi.h"));
    for (const std::string& option : compile_options()) inputs += option;
    return format("%016zx", std::hash<std::string>()(inputs));
}

// Whoever wants the same module at the same time waits for the first, and then finds it built.
class FileLock {
public:
    explicit FileLock(const std::string& path) : file(open(path.c_str(), O_CREAT | O_RDWR | O_CLOEXEC, 0644)) {
        if (file < 0) fail(INVALID_IMAGE, "cannot create %s", path.c_str());
        while (flock(file, LOCK_EX) != 0 && errno == EINTR) continue;
    }
    FileLock(const FileLock&) = delete;
    ~FileLock() { close(file); }

private:
    int file;
};

}  // namespace

void* load_source(const std::string& source) {
    const std::string folder = beside_driver("modules/"), stem = folder + cache_key(source), path = stem + ".so";
    mkdir(folder.c_str(), 0755);
    const FileLock lock(stem + ".lock");
    if (access(path.c_str(), F_OK) != 0) compile(source, stem);
    void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (!library) fail(INVALID_IMAGE, "cannot load a module: %s", dlerror());
    return library;
}

}  // namespace stand_in
