/* A stand-in libnvidia-ml.so.1 for the real nvidia-ml-py bindings to load.
 * It answers from the table that STANDIN_NVML names: lines of "QUERY CARD ARGUMENT STATUS VALUE".
 * A query that the table lacks is "not supported". */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { NOT_SUPPORTED = 3, HANG = -1, CRASH = -2 };
typedef struct { char legacy[16]; unsigned domain, bus, device, id, subsystem; char bus_id[32]; } pci_info;
typedef struct { unsigned version; char uuid[16]; int status; unsigned clique; unsigned char state, padding[3]; } fabric_info;

static char value[128];

static int ask(const char *query, void *handle, long argument) {
    char line[256], prefix[96];
    int status = NOT_SUPPORTED, length = sprintf(prefix, "%s %ld %ld ", query, (long)(intptr_t)handle - 1, argument);
    FILE *table = fopen(getenv("STANDIN_NVML"), "r");
    value[0] = 0;
    while (fgets(line, sizeof line, table))
        if (!strncmp(line, prefix, length)) sscanf(line + length, "%d %127[^\n]", &status, value);
    fclose(table);
    while (status == HANG) pause();
    if (status == CRASH) abort();
    return status;
}

static int number(const char *query, void *handle, long argument, unsigned *out) {
    int status = ask(query, handle, argument);
    *out = strtoul(value, NULL, 10);
    return status;
}

static int text(const char *query, void *handle, char *out, unsigned size) {
    int status = ask(query, handle, 0);
    snprintf(out, size, "%s", value);
    return status;
}

static int address(const char *query, void *handle, long argument, pci_info *out) {
    int status = ask(query, handle, argument);
    sscanf(value, "%x:%x:%x", &out->domain, &out->bus, &out->device);
    sprintf(out->bus_id, "%08X:%02X:%02X.0", out->domain, out->bus & 0xFF, out->device & 0xFF);
    return status;
}

#define NUMBER(name) int nvmlDeviceGet##name(void *card, unsigned *out) { return number(#name, card, 0, out); }
#define PER_PORT(name) \
    int nvmlDeviceGet##name(void *card, unsigned port, unsigned *out) { return number(#name, card, port, out); }

NUMBER(ComputeMode) NUMBER(MaxPcieLinkGeneration) NUMBER(CurrPcieLinkWidth) NUMBER(MaxPcieLinkWidth)
PER_PORT(NvLinkState) PER_PORT(NvLinkRemoteDeviceType)

int nvmlInitWithFlags(unsigned flags) { return ask("Init", NULL, 0); }
const char *nvmlErrorString(int status) { return "stand-in error"; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { return text("Driver", NULL, out, size); }
int nvmlSystemGetCudaDriverVersion(unsigned *out) { return number("CudaDriver", NULL, 0, out); }
int nvmlDeviceGetCount_v2(unsigned *out) { return number("Count", NULL, 0, out); }
int nvmlDeviceGetName(void *card, char *out, unsigned size) { return text("Name", card, out, size); }
int nvmlDeviceGetUUID(void *card, char *out, unsigned size) { return text("UUID", card, out, size); }
int nvmlDeviceGetPciInfo_v3(void *card, pci_info *out) { return address("PciInfo", card, 0, out); }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **out) {
    *out = (void *)(intptr_t)(index + 1);
    return ask("Handle", *out, 0);
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(void *card, unsigned port, pci_info *out) {
    return address("NvLinkRemotePciInfo", card, port, out);
}

int nvmlDeviceGetMemoryInfo(void *card, unsigned long long *out) {
    int status = ask("Memory", card, 0);
    out[0] = strtoull(value, NULL, 10);
    return status;
}

int nvmlDeviceGetTotalEccErrors(void *card, int kind, int counter, unsigned long long *out) {
    int status = ask("EccErrors", card, kind);
    *out = strtoull(value, NULL, 10);
    return status;
}

int nvmlDeviceGetCudaComputeCapability(void *card, int *major, int *minor) {
    int status = ask("Capability", card, 0);
    sscanf(value, "%d.%d", major, minor);
    return status;
}

int nvmlDeviceGetMigMode(void *card, unsigned *current, unsigned *pending) {
    *pending = 0;
    return number("MigMode", card, 0, current);
}

int nvmlDeviceGetP2PStatus(void *card, void *other, int index, unsigned *out) {
    return number(index == 2 ? "NvLinkP2PStatus" : "OtherP2PStatus", card, (intptr_t)other - 1, out);
}

int nvmlDeviceGetTopologyCommonAncestor(void *card, void *other, unsigned *out) {
    return number("Ancestor", card, (intptr_t)other - 1, out);
}

int nvmlDeviceGetGpuFabricInfoV(void *card, fabric_info *out) {
    int status = ask("Fabric", card, 0);
    out->state = atoi(value);
    memset(out->padding, 0xAB, sizeof out->padding); /* the bindings read four bytes where C has one */
    return status;
}
