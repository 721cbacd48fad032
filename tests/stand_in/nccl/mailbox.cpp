#include "mailbox.h"

#include <fcntl.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cinttypes>
#include <cstring>
#include <filesystem>

#include "../driver/fault.h"

namespace stand_in {
namespace {

constexpr std::string_view ID_PREFIX = "stand-in-nccl-";
constexpr size_t ID_DIGITS = 16;

void require_system(bool has_worked, const std::string& subject) {
    if (!has_worked) fail(OPERATING_SYSTEM, "system error: %s: %s", subject.c_str(), strerror(errno));
}

struct File {
    const std::string path;
    const int descriptor;

    File(const std::string& path, int flags) : path(path), descriptor(open(path.c_str(), flags | O_CLOEXEC, 0600)) {
        require_system(descriptor >= 0, path);
    }
    File(const File&) = delete;
    ~File() { close(descriptor); }

    void put(std::string_view bytes) const {
        while (!bytes.empty()) {
            const ssize_t count = write(descriptor, bytes.data(), bytes.size());
            require_system(count > 0, path);
            bytes.remove_prefix(count);
        }
    }
};

// Returns where the bytes end. Appends are atomic, so no two ranks get the same answer.
off_t append(const std::string& path, std::string_view bytes) {
    const File file(path, O_WRONLY | O_CREAT | O_APPEND);
    file.put(bytes);
    return lseek(file.descriptor, 0, SEEK_CUR);
}

std::string contents(const std::string& path) {
    const File file(path, O_RDONLY);
    std::string bytes(lseek(file.descriptor, 0, SEEK_END), '\0');
    for (size_t done = 0; done < bytes.size();) {
        const ssize_t count = pread(file.descriptor, &bytes[done], bytes.size() - done, done);
        require_system(count > 0, path);
        done += count;
    }
    return bytes;
}

// The folder is removed in the end, so only a name that `new_unique_id` could give will do.
std::string folder_of(const UniqueId& id) {
    const std::string name(id.internal, strnlen(id.internal, sizeof id.internal));
    if (name.size() != ID_PREFIX.size() + ID_DIGITS || name.find(ID_PREFIX) != 0 ||
        name.find_first_not_of("0123456789abcdef", ID_PREFIX.size()) != name.npos) {
        fail(INVALID_VALUE, "bad unique id: it is not from ncclGetUniqueId");
    }
    const char* parent = getenv("TMPDIR");
    return std::string(parent && *parent ? parent : "/tmp") + "/" + name;
}

}  // namespace

UniqueId new_unique_id() {
    uint64_t number;
    require_system(getentropy(&number, sizeof number) == 0, "getentropy");
    UniqueId id = {};
    snprintf(id.internal, sizeof id.internal, "%s%0*" PRIx64, ID_PREFIX.data(), int(ID_DIGITS), number);
    return id;
}

Mailbox::Mailbox(const UniqueId& id, Member self) : self(self), folder(folder_of(id)) {
    require_system(mkdir(folder.c_str(), 0700) == 0 || errno == EEXIST, folder);
    append(folder + "/members", {reinterpret_cast<const char*>(&self), sizeof self});
}

std::vector<Member> Mailbox::members() const {
    const std::string bytes = contents(folder + "/members");
    std::vector<Member> members(bytes.size() / sizeof(Member));
    memcpy(members.data(), bytes.data(), members.size() * sizeof(Member));
    return members;
}

void Mailbox::post(uint64_t round, std::string_view head, std::string_view body) const {
    const std::string path = part_path(round, self.rank);
    const File draft(path + ".draft", O_WRONLY | O_CREAT | O_EXCL);
    draft.put(head);
    draft.put(body);
    require_system(rename(draft.path.c_str(), path.c_str()) == 0, path);
    // Every rank has posted in the last round, so has finished with the one before it.
    if (round >= 2) unlink(part_path(round - 2, self.rank).c_str());
}

bool Mailbox::has_every_part(uint64_t round) const {
    for (int rank = 0; rank < self.ranks; ++rank) {
        if (access(part_path(round, rank).c_str(), F_OK) != 0) return false;
    }
    return true;
}

std::string Mailbox::part(uint64_t round, int rank) const { return contents(part_path(round, rank)); }

void Mailbox::leave() const {
    if (append(folder + "/departures", "x") != self.ranks) return;
    std::error_code error;
    std::filesystem::remove_all(folder, error);
    if (error) fail(OPERATING_SYSTEM, "system error: %s: %s", folder.c_str(), error.message().c_str());
}

std::string Mailbox::part_path(uint64_t round, int rank) const {
    return folder + format("/%" PRIu64 ".%d", round, rank);
}

}  // namespace stand_in
