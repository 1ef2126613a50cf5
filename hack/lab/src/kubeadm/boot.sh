# shellcheck shell=bash disable=SC2154
# Makes a machine of a new throwaway node: its disk, its name and its link to the network.
# The caller sets $disk, $name, $address, $gateway, $bridge and $outer_net.

# These survive a reboot. What is mounted below one of them must not appear below $disk too.
for directory in /etc/{belay,cni,containerd,kubernetes} /var/lib/{belay,cni,containerd,etcd,kubelet} /var/log; do
    mkdir -p "$disk$directory"
    mount --bind -o X-mount.mkdir "$disk$directory" "$directory"
    mount --make-private "$directory"
    mount --make-shared "$directory"
done
# Programs are installed here, and kubelet and host paths make directories here.
for directory in /usr /opt; do
    mkdir -p "$disk$directory"/{upper,work}
    mount -t overlay -o "lowerdir=$directory,upperdir=$disk$directory/upper,workdir=$disk$directory/work" overlay "$directory"
done

hostname "$name"
echo "$address $name" >>/etc/hosts
echo "nameserver $gateway" >/etc/resolv.conf
# The link of the last boot may outlast it for a moment.
nsenter --net="$outer_net" ip link delete "$name" 2>/dev/null || true
ip link add eth0 address "02:00:00:00:00:0${address##*.}" type veth peer name "$name" netns "$outer_net"
nsenter --net="$outer_net" ip link set "$name" master "$bridge" up
ip addr add "$address/24" dev eth0
ip link set eth0 up
ip route add default via "$gateway"
echo 1 >/proc/sys/net/ipv4/ip_forward
