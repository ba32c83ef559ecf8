<?xml version='1.0' encoding='utf-8'?>
<robot name="mug">
  <link name="body">
    <contact>
      <lateral_friction value="0.6" />
      <restitution value="0.1" />
    </contact>
    <inertial>
      <origin xyz="0.0 0.0 0.03" rpy="0 0 0" />
      <mass value="0.25" />
      <inertia ixx="0.00010833333333333333" ixy="-0.0" ixz="-0.0" iyy="0.00012708333333333332" iyz="-0.0" izz="8.541666666666666e-05" />
    </inertial>
    <visual>
      <geometry>
        <mesh filename="mesh.obj" />
      </geometry>
    </visual>
    <collision>
      <geometry>
        <mesh filename="collision.obj" />
      </geometry>
    </collision>
  </link>
</robot>