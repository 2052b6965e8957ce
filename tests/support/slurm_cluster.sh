#!/bin/sh
# Run a command beside a one-node Slurm cluster from Debian's packages.
# Start it as root in new network, mount, host-name and process namespaces. The daemons can then
# listen on loopback only, and they end with the command.
set -eu
state=$1
shift

hostname node
ip link set lo up
ip address add 127.0.0.2/8 dev lo # Slurm finds no address on a host that has only 127.0.0.1
mkdir -p "$state/etc" "$state/spool"
printf '127.0.0.1 localhost\n127.0.0.2 node\n' >"$state/hosts"
mount --bind "$state/hosts" /etc/hosts
mount --bind "$state/etc" /etc/slurm # SLURM_CONF does not reach the srun inside a job
mount -t tmpfs -o mode=755 none /run

cat >/etc/slurm/slurm.conf <<CONF
ClusterName=test
SlurmctldHost=node
SlurmUser=root
StateSaveLocation=$state/spool
SlurmdSpoolDir=$state/spool
SlurmctldLogFile=$state/slurmctld.log
SlurmdLogFile=$state/slurmd.log
JobCompType=jobcomp/filetxt
JobCompLoc=$state/completed.txt
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName=node CPUs=4 RealMemory=8000
PartitionName=all Nodes=node Default=YES State=UP
CONF

mkdir /run/munge
mungekey --create --keyfile /run/munge/key
munged --force --key-file /run/munge/key --log-file "$state/munged.log" --seed-file /run/munge/seed
slurmctld
slurmd
timeout 60 sh -c 'until sinfo --noheader --format %t | grep -qx idle; do sleep 1; done'
"$@"
