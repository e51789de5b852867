/* A stand-in libamd_smi.so for AMD's real amdsmi packages to load. RELEASE is 62, 63, 64 or 70.
 * Layouts and numbers are those in amdsmi_wrapper.py of 6.2.4, 6.3.3, 6.4.4 and 7.0.2, which AMD generates from
 * amdsmi.h. Behaviour follows ROCm/amdsmi's amd_smi.cc, amd_smi_system.cc and amd_smi_uuid.cc of ROCm 6.
 * It answers from the file that STANDIN_AMDSMI names: a line "INIT_STATUS DRIVER", then for each card a line
 * "DOMAIN:BUS:DEVICE.FUNCTION SERIAL HIVE STATUS NAME". Cards of one hive, other than 0, are joined by XGMI. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, INVALID = 1, NOT_SUPPORTED = 2, UUID_SIZE = 38, MI300X = 0x74a1 };
/* amdsmi_io_link_type_t before 7.0, and amdsmi_link_type_t from then on. The amdsmi_link_type_t of ROCm 6 has other
 * numbers, but amdsmi_topo_get_link_type never answers with those. */
enum { PCIE = 1, XGMI = 2 };
enum { TEXT = RELEASE < 64 ? 64 : 256, SERIAL_TEXT = RELEASE < 64 ? 32 : 256 };

typedef struct { uint64_t function : 3, device : 5, bus : 8, domain : 48; } bdf;
typedef struct { char version[TEXT], date[TEXT], name[TEXT]; } driver_info;
typedef struct {
    char market_name[256];
    uint32_t vendor_id;
    char vendor_name[TEXT];
    uint32_t subvendor_id;
    uint64_t device_id;
    uint32_t rev_id;
    char serial[SERIAL_TEXT]; /* the fields after it are left as the caller has zeroed them */
} asic_info;
typedef struct { bdf address; uint64_t serial; int hive, status; char name[256]; } card;

static card cards[16];
static uint32_t card_count;
static char driver[256];

/* Every function that the package binds and this file lacks is linked to this one. */
int not_supported(void) { return NOT_SUPPORTED; }

int amdsmi_init(uint64_t flags) {
    char line[512];
    int status;
    FILE *table = fopen(getenv("STANDIN_AMDSMI"), "r");
    sscanf(fgets(line, sizeof line, table), "%d %255[^\n]", &status, driver);
    for (card_count = 0; fgets(line, sizeof line, table); card_count++) {
        card *each = &cards[card_count];
        unsigned domain, bus, device, function;
        sscanf(line, "%x:%x:%x.%x %" SCNx64 " %d %d %255[^\n]", &domain, &bus, &device, &function, &each->serial,
               &each->hive, &each->status, each->name);
        each->address = (bdf){function, device, bus, domain};
    }
    fclose(table);
    return status;
}

/* Each card is a socket with one processor. Both lists are asked for twice, first for their length. */
int amdsmi_get_socket_handles(uint32_t *count, card **out) {
    *count = card_count;
    for (uint32_t at = 0; out && at < card_count; at++) out[at] = &cards[at];
    return SUCCESS;
}

int amdsmi_get_processor_handles(card *socket, uint32_t *count, card **out) {
    *count = 1;
    if (out) *out = socket;
    return SUCCESS;
}

int amdsmi_get_gpu_device_bdf(card *gpu, bdf *out) {
    *out = gpu->address;
    return SUCCESS;
}

int amdsmi_get_gpu_driver_info(card *gpu, driver_info *out) {
    snprintf(out->version, sizeof out->version, "%.*s", TEXT - 1, driver);
    strcpy(out->name, "amdgpu");
    return gpu->status;
}

int amdsmi_get_gpu_asic_info(card *gpu, asic_info *out) {
    strcpy(out->market_name, gpu->name);
    strcpy(out->vendor_name, "Advanced Micro Devices Inc. [AMD/ATI]");
    sprintf(out->serial, "%" PRIx64, gpu->serial);
    out->vendor_id = 0x1002;
    out->device_id = MI300X;
    return gpu->status;
}

/* Made of the model and the serial, whether or not the card has one. */
int amdsmi_get_gpu_device_uuid(card *gpu, unsigned *size, char *out) {
    if (*size < UUID_SIZE) return INVALID;
    sprintf(out, "%02xff%04x-0000-1000-80%02x-%012" PRIx64, (uint8_t)(gpu->serial >> 56), MI300X,
            (uint8_t)(gpu->serial >> 48), gpu->serial & 0xffffffffffff);
    return gpu->status;
}

int amdsmi_topo_get_link_type(card *one, card *other, uint64_t *hops, uint32_t *type) {
    *type = one->hive && one->hive == other->hive ? XGMI : PCIE;
    *hops = *type == XGMI ? 1 : 2;
    return one->status ? one->status : other->status;
}
