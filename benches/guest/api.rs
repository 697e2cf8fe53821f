//! One sandbox at a time, through the API.

use benchmarks::{Sample, Suite};
use serde_json::Value;

use crate::daemon::{Client, Daemon};

pub fn measure(suite: &mut Suite) {
    let firsts = [
        ("api_first_command", "base", Client::run_true as fn(&mut Client, &Value)),
        ("interpreter_first_result", "code-interpreter-v1", Client::add_one_and_one),
    ];
    for (name, template, act) in firsts {
        suite.measure(name, || {
            let daemon = Daemon::start();
            let mut client = daemon.client();
            move || {
                let (_serving, mut sample) = (&daemon, Sample::start());
                let sandbox = client.create(template);
                sample.phase("create");
                act(&mut client, &sandbox);
                sample.phase("command");
                sample.count_exits();
                client.kill(&sandbox);
                sample
            }
        });
    }
    suite.measure("exec_round_trip", || {
        let daemon = Daemon::start();
        let mut client = daemon.client();
        let sandbox = client.create("base");
        move || {
            let (_serving, sample) = (&daemon, Sample::start());
            client.run_true(&sandbox);
            sample.stop()
        }
    });
}
