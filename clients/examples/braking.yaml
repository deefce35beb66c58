name: braking
simulator:
  seconds: 12
  events:
    - {at_s: 0, vehicle: 110, speed: 0, duration_s: 5}  # the car ahead stops
jobs:
  - name: radar
    sense:
      channel: truth
      rig:
        sensors: [{name: radar, preset: radar, position: [3.7, 0, 0.2]}]
faults:
  - {channel: truth, type: delay, delay_us: 0}
command: python emergency_braking.py
assertions:
  - name: no collision
    never: min(o.gap for o in truth.objects if o.id == 110) <= 0
  - name: stands in the end
    always: truth.host.speed < 0.1
    start_s: 10
  - name: brakes once
    count: any(traffic/command.action.speed_action.absolute_target_speed == 0)
    equals: 1
  - {name: recall, score: recall, channel: truth/radar, min: 0.6}
