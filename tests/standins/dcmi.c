/* Stands in for Huawei's libdcmi.so, after dcmi_interface_api.h of the 2023 driver and the topology code of the open one.
 * Four cards of one chip each, with the ids 4 to 7. HCCS joins 4 with 5, and 6 with 7. */
#include <stdlib.h>

struct dcmi_pcie_info_all {
    unsigned int venderid, subvenderid, deviceid, subdeviceid;
    int domain;
    unsigned int bdf_busid, bdf_deviceid, bdf_funcid;
    unsigned char reserve[32];
};

static int status(const char *variable) { return getenv(variable) ? atoi(getenv(variable)) : 0; }

int dcmi_init(void) { return status("STANDIN_DCMI_INIT"); }

int dcmi_get_card_list(int *card_num, int *card_list, int list_len) {
    if (list_len < 4) return -8001;
    for (*card_num = 0; *card_num < 4; ++*card_num) card_list[*card_num] = 4 + *card_num;
    return 0;
}

int dcmi_get_device_id_in_card(int card_id, int *device_id_max, int *mcu_id, int *cpu_id) {
    *device_id_max = 1, *mcu_id = 1, *cpu_id = -1;
    return 0;
}

int dcmi_get_device_pcie_info_v2(int card_id, int device_id, struct dcmi_pcie_info_all *info) {
    if (device_id != 0) return -8007;
    *info = (struct dcmi_pcie_info_all){.venderid = 0x19e5, .deviceid = 0xd802, .bdf_busid = 0xc0 + card_id};
    return 0;
}

/* Chips other than the 910B and 910C answer that they don't support it. */
int dcmi_get_topo_info_by_device_id(int card_id1, int device_id1, int card_id2, int device_id2, int *topo_type) {
    *topo_type = card_id1 / 2 == card_id2 / 2 ? 3 : 1;
    return status("STANDIN_DCMI_TOPOLOGY");
}
