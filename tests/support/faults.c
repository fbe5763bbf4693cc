/* Preloaded into a broker, to give it a disk or a limit that a test controls. Each is a file in
 * the folder $FAULTS_DIR:
 *   free       the free bytes that the disk reports
 *   full       while it exists, no file can grow
 *   quota      likewise, but the disk reports room, and the error is EDQUOT
 *   catalog_quota  the same, for the catalog's files alone
 *   unwritable while it exists, every write to the catalog fails with EIO
 *   stalled    while it exists, no fdatasync returns
 *   failing    while it exists, every fdatasync fails
 *   files_max  the hard limit on open files, read at the start
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

/* A fault's number is its file's size, so that reading it takes no descriptor. -1 if it is off. */
static long long fault(const char *name) {
    char path[4096];
    struct stat status;
    snprintf(path, sizeof path, "%s/%s", getenv("FAULTS_DIR"), name);
    return stat(path, &status) ? -1 : status.st_size;
}

__attribute__((constructor)) static void limit_files(void) {
    long long count = fault("files_max");
    struct rlimit limit = {count, count};
    if (count >= 0) setrlimit(RLIMIT_NOFILE, &limit);
}

static int is_catalog(int file) {
    char link[64], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    return readlink(link, path, sizeof path - 1) > 0 && strstr(path, "/catalog.sqlite");
}

ssize_t pwrite64(int file, const void *data, size_t length, off64_t offset) {
    struct stat status;
    int refusal = fault("full") >= 0 ? ENOSPC : fault("quota") >= 0 ? EDQUOT : 0;
    if (fault("catalog_quota") >= 0 && is_catalog(file)) refusal = EDQUOT;
    if (fault("unwritable") >= 0 && is_catalog(file)) {
        errno = EIO;
        return -1;
    }
    if (refusal && !fstat(file, &status) && offset + (off64_t)length > status.st_size) {
        if (offset >= status.st_size) {
            errno = refusal;
            return -1;
        }
        length = status.st_size - offset;
    }
    return REAL(pwrite64)(file, data, length, offset);
}

int statvfs64(const char *path, struct statvfs64 *status) {
    int result = REAL(statvfs64)(path, status);
    long long bytes = fault("full") >= 0 ? 0 : fault("free");
    if (!result && bytes >= 0) status->f_bavail = status->f_bfree = bytes / status->f_frsize;
    return result;
}

int fdatasync(int file) {
    while (fault("stalled") >= 0) usleep(1000);
    if (fault("failing") >= 0) {
        errno = EIO;
        return -1;
    }
    return REAL(fdatasync)(file);
}
