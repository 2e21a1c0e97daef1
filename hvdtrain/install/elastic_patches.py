"""The edits that let an elastic job start on one host, and say when it waits for more."""

from functools import partial

from hvdtrain.install.edit import Edit

_in_elastic_driver = partial(Edit, "horovod/runner/elastic/driver.py")
_in_gloo_run = partial(Edit, "horovod/runner/gloo_run.py")

# An elastic job would wait ten minutes for a second host or for enough slots, without a word.
EDITS = [
    _in_gloo_run("import threading\n", "{}from horovod.runner.common.util import elastic_hosts\n"),
    _in_gloo_run("        min_hosts = _get_min_start_hosts(settings)\n", "        min_hosts = 1\n"),
    _in_gloo_run(
        "driver_service.get_common_interfaces(settings, current_hosts.host_assignment_order)",
        "elastic_hosts.choose_interfaces(settings, current_hosts.host_assignment_order,\n"
        "            network.filter_local_addresses, driver_service.get_common_interfaces)",
    ),
    _in_gloo_run(
        "    driver = ElasticDriver(rendezvous, settings.discovery,",
        "    discovery = elastic_hosts.ReachableHosts(settings.discovery, network.filter_local_addresses)\n"
        "    driver = ElasticDriver(rendezvous, discovery,",
    ),
    _in_gloo_run(
        "    server_ip = network.get_driver_ip(nics)\n", "{}    discovery.is_on_loopback = server_ip == '127.0.0.1'\n"
    ),
    _in_elastic_driver("        extra_message = ' An elastic", "        reported_slots = None\n{}"),
    _in_elastic_driver(
        "                self._wait_hosts_cond.wait(tmout.remaining())\n",
        "                has_changed = self._wait_hosts_cond.wait(min(3, tmout.remaining()))\n"
        "                if not has_changed and avail_slots != reported_slots:\n"
        "                    reported_slots = avail_slots\n"
        "                    logging.warning(f'Waiting for hosts, for up to {self._timeout} s: the job needs '\n"
        "                                    f'{min_num_proc} slots, and the usable hosts have {avail_slots}.')\n",
    ),
]
