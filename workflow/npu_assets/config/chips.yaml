# The chip table. What no source gives is left out.
#
# soc_model, hexagon, fp16, weight_sharing, os and the hub_ names: qai-hub-models 0.65.0.
# vtcm_mb: what the QAIRT 2.51 compiler writes when asked for the chip's maximum. Every chip needs
# it: the compiler's default is 4, and a chip refuses a binary that declares more than it has.
# The litert_ fields: LiteRT 2.2.0.

x-elite:
  soc_model: 60
  hexagon: 73
  vtcm_mb: 8
  fp16: true
  weight_sharing: true
  os: Windows 11
  hub_device: Snapdragon X Elite CRD
  hub_chipset: qualcomm-snapdragon-x-elite
  litert_soc: SC8380XP
  aliases: [SC8380XP]

x-plus:
  npu_of: x-elite
  os: Windows 11
  hub_device: Snapdragon X Plus 8-Core CRD
  hub_chipset: qualcomm-snapdragon-x-plus-8-core
  aliases: [SC8340XP]

x2-elite:
  soc_model: 88
  hexagon: 81
  vtcm_mb: 8
  fp16: true
  weight_sharing: true
  os: Windows 11
  hub_device: Snapdragon X2 Elite CRD
  hub_chipset: qualcomm-snapdragon-x2-elite
  litert_soc: SC8480XP
  aliases: [SC8480XP]

"888":
  soc_model: 30
  hexagon: 68
  vtcm_mb: 4
  fp16: false
  weight_sharing: false
  os: Android 11
  hub_device: Samsung Galaxy S21
  hub_chipset: qualcomm-snapdragon-888
  litert_soc: SM8350
  aliases: [SM8350]

8-gen-1:
  soc_model: 36
  hexagon: 69
  vtcm_mb: 8
  fp16: true
  weight_sharing: false
  os: Android 12
  hub_device: Samsung Galaxy S22 5G
  hub_chipset: qualcomm-snapdragon-8gen1
  litert_soc: SM8450
  aliases: [SM8450]

8-gen-2:
  soc_model: 43
  hexagon: 73
  vtcm_mb: 8
  fp16: true
  weight_sharing: true
  os: Android 13
  hub_device: Samsung Galaxy S23
  hub_chipset: qualcomm-snapdragon-8gen2
  litert_soc: SM8550
  aliases: [SM8550]

8-gen-3:
  soc_model: 57
  hexagon: 75
  vtcm_mb: 8
  fp16: true
  weight_sharing: true
  os: Android 14
  hub_device: Samsung Galaxy S24
  hub_chipset: qualcomm-snapdragon-8gen3
  litert_soc: SM8650
  aliases: [SM8650]

8-elite:
  soc_model: 69
  hexagon: 79
  vtcm_mb: 8
  fp16: true
  weight_sharing: true
  os: Android 15
  hub_device: Samsung Galaxy S25
  hub_chipset: qualcomm-snapdragon-8-elite-for-galaxy
  litert_soc: SM8750
  aliases: [SM8750, SM8750-AC, Samsung Galaxy S25 (Family)]

8-elite-gen-5:
  soc_model: 87
  hexagon: 81
  vtcm_mb: 8
  fp16: true
  weight_sharing: true
  os: Android 16
  hub_device: Samsung Galaxy S26
  hub_chipset: qualcomm-snapdragon-8-elite-gen5-for-galaxy
  litert_soc: SM8850
  aliases: [SM8850, SM8850-AD]

8-elite-gen-6:
  soc_model: 113
  hexagon: 85
  vtcm_mb: 8
  fp16: true
  weight_sharing: true
  os: Android 17
  hub_device: Snapdragon 8 Elite Gen 6 QRD
  hub_chipset: qualcomm-snapdragon-8-elite-gen6
  aliases: [SM8950]

8-elite-extreme-gen-6:
  soc_model: 103
  hexagon: 85
  vtcm_mb: 12
  fp16: true
  weight_sharing: true
  os: Android 17
  hub_device: Snapdragon 8 Elite Extreme Gen 6 QRD
  hub_chipset: qualcomm-snapdragon-8-elite-extreme-gen6
  aliases: [SM8975]

7-gen-4:
  soc_model: 86
  hexagon: 73
  vtcm_mb: 4
  fp16: false
  weight_sharing: true
  os: Android 15
  hub_device: Snapdragon 7 Gen 4 QRD
  hub_chipset: qualcomm-snapdragon-7gen4
  aliases: [SM7750]

778g:
  soc_model: 35
  hexagon: 68
  vtcm_mb: 2
  fp16: false
  weight_sharing: true
  os: Android 12
  hub_device: Samsung Galaxy A73 5G
  hub_chipset: qualcomm-snapdragon-778g
  aliases: [SM7325]

rb3-gen2:
  soc_model: 93
  hexagon: 68
  vtcm_mb: 2
  fp16: false
  weight_sharing: false
  os: Qualcomm Linux 1.6
  hub_device: Dragonwing RB3 Gen 2 Vision Kit
  hub_chipset: qualcomm-qcs6490
  litert_soc: QCM6490
  litert_soc_model: 35
  aliases: [QCS6490, QCM6490]

q-6690:
  soc_model: 78
  hexagon: 73
  vtcm_mb: 2
  fp16: false
  weight_sharing: true
  os: Android 15
  hub_device: Dragonwing Q-6690 MTP
  hub_chipset: qualcomm-qcm6690
  aliases: [QCM6690]

ventuno-q:
  soc_model: 82
  hexagon: 75
  vtcm_mb: 8
  fp16: true
  weight_sharing: true
  os: Ubuntu 24.04
  hub_device: Arduino VENTUNO Q
  hub_chipset: qualcomm-qcs8275
  litert_soc: QCS8275
  aliases: [QCS8275]

iq-9075:
  soc_model: 77
  hexagon: 73
  vtcm_mb: 8
  fp16: true
  weight_sharing: true
  os: Qualcomm Linux 1.9
  hub_device: Dragonwing IQ-9075 EVK
  hub_chipset: qualcomm-qcs9075
  litert_soc: QCS9075
  aliases: [QCS9075, QCS9100, IQ-9]

qcs8550:
  soc_model: 43
  hexagon: 73
  vtcm_mb: 8
  fp16: true
  weight_sharing: true
  os: Android 12
  hub_device: QCS8550 (Proxy)
  hub_chipset: qualcomm-qcs8550-proxy

sa8775p:
  soc_model: 52
  hexagon: 73
  vtcm_mb: 8
  fp16: true
  weight_sharing: true
  os: Android 14
  hub_device: SA8775P ADP
  hub_chipset: qualcomm-sa8775p

sa8295p:
  soc_model: 39
  hexagon: 68
  vtcm_mb: 8
  fp16: true
  weight_sharing: true
  os: Android 14
  hub_device: SA8295P ADP
  hub_chipset: qualcomm-sa8295p
  litert_soc: SA8295
  aliases: [SA8295]

sa7255p:
  soc_model: 67
  hexagon: 75
  vtcm_mb: 8
  fp16: true
  weight_sharing: true
  os: Android 14
  hub_device: SA7255P ADP
  hub_chipset: qualcomm-sa7255p

# AI Hub lists these without hosting them, and gives only their soc_model. Each takes the NPU
# figures of the hosted chip with that number.
sa8255p: {npu_of: sa8775p, litert_soc: SA8255, aliases: [SA8255]}
sa8650p: {npu_of: sa8775p}
iq-x5121: {npu_of: x-elite}
iq-x7181: {npu_of: x-elite}
q-7790: {npu_of: 7-gen-4}
q-8750: {npu_of: 8-elite}
xr2-gen-2: {npu_of: 8-gen-1}
