"""All that is particular to Genie, the runtime of Qualcomm's that phones use."""
