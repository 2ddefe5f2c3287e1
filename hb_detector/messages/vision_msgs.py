"""The message definitions of vision_msgs 4.1.1 (Humble, Jazzy).

rosbags does not include these types, and Humble's bags do not embed them. The ROS sandbox generates
its vision_msgs from this file, so it uses the standard library only.
"""

DEFINITIONS: dict[str, str] = {
    'Point2D': 'float64 x\nfloat64 y\n',
    'Pose2D': 'vision_msgs/Point2D position\nfloat64 theta\n',
    'BoundingBox2D': 'vision_msgs/Pose2D center\nfloat64 size_x\nfloat64 size_y\n',
    'BoundingBox3D': 'geometry_msgs/Pose center\ngeometry_msgs/Vector3 size\n',
    'ObjectHypothesis': 'string class_id\nfloat64 score\n',
    'ObjectHypothesisWithPose': (
        'vision_msgs/ObjectHypothesis hypothesis\ngeometry_msgs/PoseWithCovariance pose\n'
    ),
    **{
        f'Detection{space}': (
            'std_msgs/Header header\n'
            'vision_msgs/ObjectHypothesisWithPose[] results\n'
            f'vision_msgs/BoundingBox{space} bbox\n'
            'string id\n'
        )
        for space in ('2D', '3D')
    },
    'Detection2DArray': 'std_msgs/Header header\nvision_msgs/Detection2D[] detections\n',
    'Detection3DArray': 'std_msgs/Header header\nvision_msgs/Detection3D[] detections\n',
    'VisionInfo': (
        'std_msgs/Header header\nstring method\nstring database_location\nint32 database_version\n'
    ),
}
